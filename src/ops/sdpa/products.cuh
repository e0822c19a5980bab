// The two products of attention, by a warp or, on Hopper, by a warpgroup. Either way a warp has the
// sums of sixteen rows, as mma() lays them out.
#pragma once

#include "kernels/cuda/tf32.cuh"
#include "kernels/cuda/wgmma.cuh"
#include "ops/sdpa/panels.cuh"

namespace opkiln::ops::flash {

template <class Cell, int Features>
struct WarpProducts {
  using T = Cell;
  template <int Rows>
  using Panel = PaddedPanel<T, Rows, Features>;
  static constexpr int kSize = Features;
  static constexpr int kRowsTogether = kWarpRows;
  static constexpr int kKeys = kSize * sizeof(T) > 256 ? 32 : 64;
  static constexpr int kResidentBlocks = kSize * sizeof(T) <= 128 ? 3 : 2;
  static constexpr bool kIsCompiled = true;

  __device__ static void publish_panels() {}

  __device__ static void add_dots(float (*scores)[4], const Panel<kBlockRows>& queries,
                                  const Panel<kKeys>& keys) {
    const int first_row = threadIdx.x / kWarpSize * kWarpRows;
#pragma unroll
    for (int column = 0; column < kSize; column += 32 / sizeof(T)) {
      add_dot_products<kKeys / 8>(scores, load_fragment(queries.rows + first_row, column),
                                  keys.rows, column);
    }
  }

  __device__ static void add_values(float (*mixes)[4], const float (*weights)[4],
                                    const Panel<kKeys>& values) {
    if constexpr (std::is_same_v<T, float>) {
      // The tensor cores round each sum towards zero, which would add up over a long row.
      float added[kSize / 8][4] = {};
#pragma unroll
      for (int block = 0; block < kKeys / 8; ++block) {
        add_product<kSize / 8>(added, weights[block], values.rows + 8 * block);
      }
#pragma unroll
      for (int at = 0; at < kSize / 2; ++at) mixes[at / 4][at % 4] += added[at / 4][at % 4];
    } else {
#pragma unroll
      for (int block = 0; block < kKeys / 8; block += 2) {
        add_product<kSize / 8>(mixes, round_fragment<T>(weights + block), values.rows + 8 * block);
      }
    }
  }
};

#define OPKILN_WGMMA_64(type, operands, ...)                                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" OPKILN_NAMES_32 \
               "}, " operands ";"                                                               \
               : OPKILN_SUMS_32(0)                                                              \
               : __VA_ARGS__)
#define OPKILN_WGMMA_64_OF_T(...)         \
  if constexpr (kIsHalf<T>) {             \
    OPKILN_WGMMA_64("f16", __VA_ARGS__);  \
  } else {                                \
    OPKILN_WGMMA_64("bf16", __VA_ARGS__); \
  }

template <class Cell, int Features>
struct WarpgroupProducts {
  using T = Cell;
  template <int Rows>
  using Panel = SwizzledPanel<T, Rows, Features>;
  static constexpr int kSize = Features;
  static constexpr int kRowsTogether = kBlockRows;
  static constexpr int kKeys = 64;
  static constexpr int kResidentBlocks = kSize == 64 ? 4 : 2;
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  static constexpr bool kIsCompiled = true;
#else
  static constexpr bool kIsCompiled = false;
#endif

  // Shows this thread's writes to the tensor cores, which read by a path of their own.
  __device__ static void publish_panels() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  __device__ static void add_dots(float (*scores)[4], const Panel<kBlockRows>& queries,
                                  const Panel<kKeys>& keys) {
    float* sums = scores[0];
    const uint64_t a = swizzled_rows(shared_address(queries.halves));
    const uint64_t b = swizzled_rows(shared_address(keys.halves));
    run<32>(sums, [&] {
#pragma unroll
      for (int step = 0; step < kSize / 16; ++step) {
        const auto offset = [&](int half) { return (step / 4 * half + step % 4 * 32) / 16; };
        OPKILN_WGMMA_64_OF_T("%32, %33, 1, 1, 1, 0, 0", "l"(a + offset(sizeof(queries.halves[0]))),
                             "l"(b + offset(sizeof(keys.halves[0]))))
      }
    });
  }

  __device__ static void add_values(float (*mixes)[4], const float (*weights)[4],
                                    const Panel<kKeys>& values) {
    Fragment rounded[kKeys / 16];
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      rounded[step] = round_fragment<T>(weights + 2 * step);
#pragma unroll
      for (uint32_t& word : rounded[step].words) pin(word);
    }
    constexpr int kStepBytes = 16 * sizeof(values.halves[0][0]);
    const uint64_t b = swizzled_rows(shared_address(values.halves));
    run<kSize / 2>(mixes[0], [&] {
#pragma unroll
      for (int at = 0; at < kSize / 64 * kKeys / 16; ++at) {
        float* sums = mixes[at / 4 * 8];
        const uint32_t* a = rounded[at % 4].words;
        // The last operand transposes b, which has a row for each key.
        OPKILN_WGMMA_64_OF_T("{%32, %33, %34, %35}, %36, 1, 1, 1, 1", "r"(a[0]), "r"(a[1]),
                             "r"(a[2]), "r"(a[3]), "l"(b + at * kStepBytes / 16))
      }
    });
  }

 private:
  template <int Count, class Products>
  __device__ static void run(float* sums, const Products& products) {
    const auto pin_all = [&] {
#pragma unroll
      for (int i = 0; i < Count; ++i) pin(sums[i]);
    };
    pin_all();
    begin_products();
    products();
    commit_products();
    await_products<0>();
    pin_all();
  }
};

#undef OPKILN_WGMMA_64_OF_T
#undef OPKILN_WGMMA_64

}  // namespace opkiln::ops::flash
