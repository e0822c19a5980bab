// One warp's products of registers and shared memory. Sums are sixteen rows by blocks of eight
// columns, each laid out as mma() has it. Rows of shared memory start at multiples of 16 bytes, and
// an odd multiple as their stride keeps them in different banks.
#pragma once

#include "kernels/cuda/mma.cuh"
#include "opkiln/cuda.cuh"

namespace opkiln::cuda {

// As load_matrices(), with each matrix transposed.
__device__ inline uint4 load_transposed(const void* row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(row))
               : "memory");
  return words;
}

// Sixteen rows of `a`, and the 32 bytes of each from `column`.
template <class T, int Stride>
__device__ Fragment load_fragment(const T (*a)[Stride], int column) {
  const int lane = threadIdx.x % kWarpSize;
  const uint4 words = load_matrices(&a[lane % 16][column + lane / 16 * (16 / sizeof(T))]);
  return {{words.x, words.y, words.z, words.w}};
}

// Operand B for two blocks, if `b` has a row for each result: x and y, then z and w.
template <class T, int Stride>
__device__ uint4 load_rows(const T (*b)[Stride], int column) {
  const int lane = threadIdx.x % kWarpSize;
  return load_matrices(&b[lane % 8 + lane / 16 * 8][column + lane / 8 % 2 * (16 / sizeof(T))]);
}

// Two blocks of sums, rounded to be the next product's operand A.
template <class T>
__device__ Fragment round_fragment(const float (*sums)[4]) {
  return {{round_pair<T>({sums[0][0], sums[0][1]}), round_pair<T>({sums[0][2], sums[0][3]}),
           round_pair<T>({sums[1][0], sums[1][1]}), round_pair<T>({sums[1][2], sums[1][3]})}};
}

// sums += a b, where b is sixteen rows.
template <int Blocks, class T, int Stride>
__device__ void add_product(float (*sums)[4], const Fragment& a, const T (*b)[Stride]) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int block = 0; block < Blocks; block += 2) {
    const uint4 words = load_transposed(&b[lane % 16][8 * (block + lane / 16)]);
    mma<T>(sums[block], a, words.x, words.y);
    mma<T>(sums[block + 1], a, words.z, words.w);
  }
}

// sums += a b^T, over the sixteen columns of b from `column`.
template <int Blocks, class T, int Stride>
__device__ void add_dot_products(float (*sums)[4], const Fragment& a, const T (*b)[Stride],
                                 int column) {
#pragma unroll
  for (int block = 0; block < Blocks; block += 2) {
    const uint4 words = load_rows(b + 8 * block, column);
    mma<T>(sums[block], a, words.x, words.y);
    mma<T>(sums[block + 1], a, words.z, words.w);
  }
}

}  // namespace opkiln::cuda
