// A few rows of floats times a span of the cache, which is both the scores and the mix of
// values.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cpu/in_order.h"
#include "ops/attention/attention.h"
#include "ops/attention/span_prefetch.h"

namespace opkiln::ops::OPKILN_SIMD {

using simd::F32;
using simd::kLanes;

// Between rows of queries, and of scores. As a constant it needs no instructions, and with the
// extra line the rows fall in different sets of the cache.
inline constexpr int64_t kRowStride = kMaxHeadSize + 16;

namespace softmax_detail {

// sums[row] = a[row] . b, where b is a part of the cache. It prefetches by its schedule as it goes.
template <class Schedule>
struct Product {
  // Scores. A block of keys is [feature][16 positions].
  static OPKILN_ALWAYS_INLINE Product with_keys(const float* queries, int64_t head_size,
                                                int64_t pitch, Schedule schedule) {
    return {/*a=*/queries,
            /*b_stride=*/kKeyBlock,
            /*b_block_stride=*/pitch * kKeyBlock,
            /*depth=*/head_size,
            /*sums_stride=*/kRowStride,
            /*adds=*/false,
            schedule};
  }

  // The weighted sum of values, which are [position][feature].
  static OPKILN_ALWAYS_INLINE Product with_values(const float* weights, int64_t positions,
                                                  int64_t pitch, int64_t sums_stride,
                                                  Schedule schedule) {
    return {/*a=*/weights,
            /*b_stride=*/pitch,
            /*b_block_stride=*/kKeyBlock,
            /*depth=*/positions,
            sums_stride,
            /*adds=*/true,
            schedule};
  }

  const float* a;  // Its rows are kRowStride apart.
  int64_t b_stride;
  int64_t b_block_stride;  // From one 16 columns to the next.
  int64_t depth;
  int64_t sums_stride;
  bool adds;  // To what `sums` holds.
  Schedule schedule;
};

OPKILN_ALWAYS_INLINE F32 load_cells(const Float16* cells) { return simd::load(cells); }
OPKILN_ALWAYS_INLINE F32 load_cells(const int8_t* cells) {
  return simd::to_float(simd::widen(cells));
}

// Adds one step of the depth. The shorter side stays in registers while the longer one passes by.
template <int Rows, int Vectors, class Cell>
OPKILN_ALWAYS_INLINE void add_step(const float* a, const Cell* b, int64_t b_block_stride,
                                   F32 (&partial)[Rows][Vectors]) {
  const auto row = [&](int r) { return simd::splat(a[r * kRowStride]); };
  const auto column = [&](int v) {
    return load_cells(b + v * kLanes / kKeyBlock * b_block_stride + v * kLanes % kKeyBlock);
  };
  constexpr bool kHoldsRows = Rows < Vectors;
  constexpr int kHeld = std::min(Rows, Vectors);
  F32 held[kHeld];
  OPKILN_UNROLL
  for (int i = 0; i < kHeld; ++i) held[i] = kHoldsRows ? row(i) : column(i);
  OPKILN_UNROLL
  for (int j = 0; j < Rows * Vectors / kHeld; ++j) {
    const F32 passing = kHoldsRows ? column(j) : row(j);
    OPKILN_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      F32& sum = kHoldsRows ? partial[i][j] : partial[j][i];
      sum = cpu::OPKILN_SIMD::fma_in_order(held[i], passing, sum);
    }
  }
}

// Rows x Vectors of the sums, which stay in registers.
template <int Rows, int Vectors, class Schedule, class Cell>
OPKILN_ALWAYS_INLINE void multiply_tile(Product<Schedule>& p, const Cell* b, float* sums) {
  const auto each_sum = [&](const auto& body) __attribute__((always_inline)) {
    OPKILN_UNROLL
    for (int r = 0; r < Rows; ++r) {
      OPKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) body(r, v, sums + r * p.sums_stride + v * kLanes);
    }
  };
  F32 partial[Rows][Vectors] = {};
  if (p.adds) each_sum([&](int r, int v, float* sum) { partial[r][v] = simd::load(sum); });
  // The count of instructions sets the pace, so the loop's own are shared among several steps.
  constexpr int kStepBytes = Vectors * kLanes * sizeof(Cell);
  constexpr int kSteps = std::max(8, kBatchBytes / kStepBytes);
  const float* a = p.a;
  for (; a != p.a + p.depth / kSteps * kSteps; a += kSteps, b += kSteps * p.b_stride) {
    OPKILN_UNROLL
    for (int d = 0; d < kSteps; ++d) {
      add_step(a + d, b + d * p.b_stride, p.b_block_stride, partial);
      keep_pace<kStepBytes>(p.schedule, d, partial[0][0]);
    }
  }
  for (; a != p.a + p.depth; ++a, b += p.b_stride) add_step(a, b, p.b_block_stride, partial);
  each_sum([&](int r, int v, float* sum) { simd::store(sum, partial[r][v]); });
}

// `blocks` of 16 columns, in the widest tiles that fit the registers.
template <int Rows, class Schedule, class Cell>
OPKILN_ALWAYS_INLINE void multiply_blocks(Product<Schedule>& p, const Cell* b, int blocks,
                                          float* sums) {
  constexpr int kBlockVectors = kKeyBlock / kLanes;
  constexpr int kWide = (Rows * 4 + std::min(Rows, 4) < simd::kRegisters ? 4 : 2) / kBlockVectors;
  int64_t block = 0;
  for (; block + kWide <= blocks; block += kWide) {
    multiply_tile<Rows, kWide * kBlockVectors>(p, b + block * p.b_block_stride,
                                               sums + block * kKeyBlock);
  }
  for (; kWide > 1 && block < blocks; ++block) {
    multiply_tile<Rows, kBlockVectors>(p, b + block * p.b_block_stride, sums + block * kKeyBlock);
  }
}

template <int Rows, class Cell>
void multiply(Product<OneRun> p, const Cell* b, int blocks, float* sums) {
  multiply_blocks<Rows>(p, b, blocks, sums);
}

}  // namespace softmax_detail
}  // namespace opkiln::ops::OPKILN_SIMD
