// The positions that a block of attend_kernel takes at once, and its two products with them.
#pragma once

#include <algorithm>

#include "kernels/cuda/wgmma.cuh"
#include "ops/attention/stage.cuh"

namespace opkiln::ops::attend {

inline constexpr int kTileWarps = 4;  // A warpgroup.

// As wgmma(), but each row of `b` is one of the sixteen that are summed over.
#define OPKILN_TRANSPOSED_WGMMA(columns, count, operands)                                       \
  __device__ inline void transposed_wgmma(float(&blocks)[(columns) / 8][4], const Fragment& a,  \
                                          uint64_t b) {                                         \
    float* sums = blocks[0];                                                                    \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns                                   \
                 "k16.f32.f16.f16"                                                              \
                 " {" OPKILN_NAMES_##count "}, " operands ", 1, 1, 1, 1;"                       \
                 : OPKILN_SUMS_##count(0)                                                       \
                 : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "l"(b)); \
  }
OPKILN_TRANSPOSED_WGMMA(16, 8, "{%8, %9, %10, %11}, %12")
OPKILN_TRANSPOSED_WGMMA(32, 16, "{%16, %17, %18, %19}, %20")
OPKILN_TRANSPOSED_WGMMA(64, 32, "{%32, %33, %34, %35}, %36")
OPKILN_TRANSPOSED_WGMMA(128, 64, "{%64, %65, %66, %67}, %68")
OPKILN_TRANSPOSED_WGMMA(256, 128, "{%128, %129, %130, %131}, %132")

// They lie in one page. With Hopper, the four warps multiply as one, straight from shared memory.
template <int Size, class Cell, bool Hopper>
struct Tile {
  using Block = Stage<Size, Cell>;
  static constexpr int kSize = Size;
  static constexpr bool kIsHopper = Hopper;
  static constexpr int kStages = std::min(4, kMaxHeadSize / Size);
  static constexpr int kPositions = kStages * kKeyBlock;
  // A warp has no registers for the whole mix of a larger head, so blocks take a slice each.
  static constexpr int kSlice = Size <= 256 ? Size : 128;

  Block stages[kStages];

  __device__ void start_loading(const Problem& problem, int key_head, int page, int start,
                                int first, int end) {
    const int warp = threadIdx.x / kWarpSize;
    Block& stage = stages[warp % kStages];
    const BlockSource source(problem, key_head, page, start + warp % kStages * kKeyBlock, first,
                             end);
    const auto copy_with = [&](auto copy) {
      if (warp < kStages) stage.start_keys(problem, source, copy);
      if (warp >= kTileWarps - kStages) stage.start_values(problem, source, copy);
    };
    problem.has_aligned_caches ? copy_with(AlignedCopy{}) : copy_with(BytewiseCopy{});
  }

  __device__ static void await_loading() {
    await_copies();
    if constexpr (Hopper) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
  }

  __device__ void add_scores(float (&scores)[2 * kStages][4],
                             Fragment (&queries)[Size / 16]) const {
    if constexpr (Hopper) {
      multiply(scores, queries, [&](int i) { return stages[0].describe_keys(i); });
    } else {
#pragma unroll
      for (int i = 0; i < Size / 16; ++i) {
#pragma unroll
        for (int stage = 0; stage < kStages; ++stage) {
          add_halves(scores + 2 * stage, queries[i], stages[stage].key(i));
        }
      }
    }
  }

  __device__ void add_values(const Problem& problem, float (&mixes)[kSlice / 8][4],
                             Fragment (&weights)[kStages], unsigned slice) const {
    if constexpr (Hopper) {
      multiply(mixes, weights, [&](int i) { return stages[i].describe_values(slice * kSlice); });
    } else {
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage) {
#pragma unroll
        for (int i = 0; i < kSlice / 16; ++i) {
          add_halves(mixes + 2 * i, weights[stage],
                     stages[stage].value(problem, slice * (kSlice / 16) + i));
        }
      }
    }
  }

 private:
  __device__ static void add_halves(float (*sums)[4], const Fragment& a, const Fragment& both) {
    mma<__half>(sums[0], a, both.words[0], both.words[2]);
    mma<__half>(sums[1], a, both.words[1], both.words[3]);
  }

  template <int Blocks, int Steps, class Describe>
  __device__ static void multiply(float (&sums)[Blocks][4], Fragment (&a)[Steps],
                                  const Describe& describe) {
    const auto pin_all = [&] {
#pragma unroll
      for (int i = 0; i < 4 * Blocks; ++i) pin(sums[i / 4][i % 4]);
#pragma unroll
      for (int i = 0; i < 4 * Steps; ++i) pin(a[i / 4].words[i % 4]);
    };
    pin_all();
    begin_products();
#pragma unroll
    for (int i = 0; i < Steps; ++i) transposed_wgmma(sums, a[i], describe(i));
    commit_products();
    await_products<0>();
    pin_all();
  }
};

}  // namespace opkiln::ops::attend
