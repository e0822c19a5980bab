// float32 products on the tensor cores, which read only the first 11 bits of each operand. A second
// operand holds what that drops, and three products give about 21 bits.
#pragma once

#include "kernels/cuda/warp_product.cuh"

namespace opkiln::cuda {

__device__ inline uint32_t tf32_remainder(uint32_t bits) {
  return __float_as_uint(__uint_as_float(bits) - __uint_as_float(bits & 0xffffe000U));
}

// Operand A, 16 by 8. Word e + 2h is row g + 8e, column 4h + t.
class SplitFragment {
 public:
  __device__ explicit SplitFragment(const Fragment& floats) : high_(floats) {
#pragma unroll
    for (int i = 0; i < 4; ++i) low_.words[i] = tf32_remainder(floats.words[i]);
  }

  // sums += this b, where b0 and b1 are rows t and t + 4 of column g.
  __device__ void multiply(float* sums, uint32_t b0, uint32_t b1) const {
    add(sums, low_, b0, b1);
    add(sums, high_, tf32_remainder(b0), tf32_remainder(b1));
    add(sums, high_, b0, b1);
  }

 private:
  __device__ static void add(float* sums, const Fragment& a, uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b0), "r"(b1));
  }

  Fragment high_;
  Fragment low_;
};

// sums += a b^T, over the eight columns of b from `column`.
template <int Blocks, int Stride>
__device__ void add_dot_products(float (*sums)[4], const Fragment& a, const float (*b)[Stride],
                                 int column) {
  const SplitFragment split(a);
#pragma unroll
  for (int block = 0; block < Blocks; block += 2) {
    const uint4 words = load_rows(b + 8 * block, column);
    split.multiply(sums[block], words.x, words.y);
    split.multiply(sums[block + 1], words.z, words.w);
  }
}

// sums += a b, where a is a block of earlier sums and b is eight rows. A lane has columns 2t and
// 2t + 1 of a, so those rows of b take the places t and t + 4.
template <int Blocks, int Stride>
__device__ void add_product(float (*sums)[4], const float (&a)[4], const float (*b)[Stride]) {
  const int lane = threadIdx.x % kWarpSize;
  const auto bits = [](float value) { return __float_as_uint(value); };
  const SplitFragment split(Fragment{{bits(a[0]), bits(a[2]), bits(a[1]), bits(a[3])}});
#pragma unroll
  for (int block = 0; block < Blocks; ++block) {
    const int column = 8 * block + lane / 4;
    split.multiply(sums[block], bits(b[lane % 4 * 2][column]), bits(b[lane % 4 * 2 + 1][column]));
  }
}

}  // namespace opkiln::cuda
