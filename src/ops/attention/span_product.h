// A few rows of floats times a span of the float16 cache, which is both the scores and the mix of
// values.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cpu/float_rows.h"
#include "kernels/cpu/in_order.h"
#include "kernels/cpu/prefetcher.h"
#include "ops/attention/attention.h"

namespace opkiln::ops::OPKILN_SIMD {

using simd::F32;
using simd::kLanes;

// Between rows of queries, and of scores. As a constant it needs no instructions, and with the
// extra line the rows fall in different sets of the cache.
inline constexpr int64_t kRowStride = kMaxHeadSize + 16;

namespace softmax_detail {

// What is read next, which a product asks for at its own pace, in turns of several lines.
inline constexpr int kTurnLines = kLanes == 16 ? 8 : 4;

struct OneRun {
  uintptr_t at;

  explicit OneRun(const Float16* start) : at(reinterpret_cast<uintptr_t>(start)) {}
  uintptr_t line(int index) const { return at + int64_t{64} * index; }
  void end_turn() { at += 64 * kTurnLines; }
};

// Keys and values, which take turns line by line.
struct KeysAndValues {
  using Turns = cpu::OPKILN_SIMD::PageTurns<kTurnLines / 2>;
  Turns turns;
  uintptr_t at;
  uintptr_t to_values;

  // For a span of `bytes` of each, which `later` bytes follow. Little past those is asked for.
  KeysAndValues(const Float16* keys, const Float16* values, int64_t bytes, int64_t later)
      : turns(!cpu::OPKILN_SIMD::prefetches_eagerly() && later >= Turns::kReach),
        at(reinterpret_cast<uintptr_t>(keys) +
           (turns.are_taken() ? bytes / 4 : std::min(bytes, later))),
        to_values(reinterpret_cast<uintptr_t>(values) - reinterpret_cast<uintptr_t>(keys)) {}
  uintptr_t line(int index) const { return turns.line(at, index / 2) + index % 2 * to_values; }
  void end_turn() { at += 64 * kTurnLines / 2; }

  void catch_up(const Float16* keys) const {
    turns.catch_up(reinterpret_cast<uintptr_t>(keys), at, [&](uintptr_t key) {
      cpu::OPKILN_SIMD::prefetch_address(key, 1);
      cpu::OPKILN_SIMD::prefetch_address(key + to_values, 1);
    });
  }
};

template <class Upcoming>
struct Product {
  const float* a;  // Its rows are kRowStride apart.
  int64_t b_stride;
  int64_t b_block_stride;  // From one 16 columns to the next.
  int64_t depth;
  int64_t sums_stride;
  bool adds;
  Upcoming upcoming;
};

// Adds one step of the depth. The shorter side stays in registers while the longer one passes by.
template <int Rows, int Vectors>
OPKILN_ALWAYS_INLINE void add_step(const float* a, const Float16* b, int64_t b_block_stride,
                                   F32 (&partial)[Rows][Vectors]) {
  const auto row = [&](int r) { return simd::splat(a[r * kRowStride]); };
  const auto column = [&](int v) {
    return simd::load(b + v * kLanes / kKeyBlock * b_block_stride + v * kLanes % kKeyBlock);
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

// sums[row] (+)= a[row] . b
template <int Rows, int Vectors, class Upcoming>
OPKILN_ALWAYS_INLINE void multiply_tile(Product<Upcoming>& p, const Float16* b, float* sums) {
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
  constexpr int kStepBytes = Vectors * kLanes * sizeof(Float16);
  constexpr int kSteps = std::max(8, 64 * kTurnLines / kStepBytes);
  const float* a = p.a;
  for (; a != p.a + p.depth / kSteps * kSteps; a += kSteps, b += kSteps * p.b_stride) {
    OPKILN_UNROLL
    for (int d = 0; d < kSteps; ++d) {
      add_step(a + d, b + d * p.b_stride, p.b_block_stride, partial);
      const int end_line = (d + 1) * kStepBytes / 64;
      OPKILN_UNROLL
      for (int line = d * kStepBytes / 64; line < end_line; ++line) {
        cpu::OPKILN_SIMD::prefetch_after(partial[0][0], p.upcoming.line(line % kTurnLines));
        if ((line + 1) % kTurnLines == 0) p.upcoming.end_turn();
      }
    }
  }
  for (; a != p.a + p.depth; ++a, b += p.b_stride) add_step(a, b, p.b_block_stride, partial);
  each_sum([&](int r, int v, float* sum) { simd::store(sum, partial[r][v]); });
}

// `blocks` of 16 columns, in the widest tiles that fit the registers.
template <int Rows, class Upcoming>
OPKILN_ALWAYS_INLINE void multiply_blocks(Product<Upcoming>& p, const Float16* b, int blocks,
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

template <int Rows>
void multiply(Product<OneRun> p, const Float16* b, int blocks, float* sums) {
  multiply_blocks<Rows>(p, b, blocks, sums);
}

}  // namespace softmax_detail
}  // namespace opkiln::ops::OPKILN_SIMD
