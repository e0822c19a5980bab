// The arithmetic of attention on a CPU. Positions are folded into each row's softmax a span at a
// time, so no score outlives its span.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "kernels/cpu/blocking.h"
#include "opkiln/simd/exp.h"
#include "ops/attention/span_product.h"

namespace opkiln::ops::OPKILN_SIMD {

inline constexpr int kFoldedRows = 6;
// Qwen 2 has seven queries for each key, and larger models eight.
inline constexpr int kStreamedRows = kLanes == 16 ? 8 : kFoldedRows;
// Memory is fastest when keys and values are used soon after they are prefetched.
inline constexpr int kStreamedSpan = std::max(kKeyBlock, 2 * kLanes);

// Rows that share a key head. A row's state is its weighted sum of values, the total of its weights
// in each lane, and its peak: a score s has the weight 2^(s - peak).
struct SoftmaxRows {
  const float* queries;
  float* states;
  int size;
  int count;

  static int state_size(int size) { return size + 32; }
  float* sum(int row) const { return states + int64_t{row} * state_size(size); }
  float* totals(int row) const { return sum(row) + size; }
  float& peak(int row) const { return totals(row)[kLanes]; }

  void scale(int row, F32 factor) const {
    for (int d = 0; d < size + kLanes; d += kLanes) {
      simd::store(sum(row) + d, simd::load(sum(row) + d) * factor);
    }
  }
  // What the weights of `row` are multiplied by if its peak becomes `higher`.
  F32 share_under(int row, float higher) const {
    return simd::exp2(simd::splat(peak(row) - higher));
  }
  void raise_peak(int row, float higher) const {
    scale(row, share_under(row, higher));
    peak(row) = higher;
  }
  void merge(int row, int source) const {
    if (peak(source) > peak(row)) raise_peak(row, peak(source));
    const F32 share = share_under(source, peak(row));
    for (int d = 0; d < size + kLanes; d += kLanes) {
      float* own = sum(row) + d;
      simd::store(own, simd::fma(simd::load(sum(source) + d), share, simd::load(own)));
    }
  }
  // One more score, whose value is zero.
  void add_sink(int row, float score) const {
    if (score > peak(row)) raise_peak(row, score);
    *totals(row) += std::exp2(score - peak(row));
  }
  void normalize(int row) const {
    scale(row, simd::splat(1 / simd::reduce_sum(simd::load(totals(row)))));
  }

  SoftmaxRows slice(int first, int most) const {
    return {queries + first * kRowStride, sum(first), size, std::min(most, count - first)};
  }
  void reset() const {
    std::fill(sum(0), sum(count), 0.0F);
    for (int row = 0; row < count; ++row) peak(row) = -FLT_MAX;
  }
};

// Positions of one head, from the start of a block of keys.
template <class Cell>
struct Span {
  const Cell* keys;
  const Cell* values;
  int count;
};

// The positions in a span that a row may see, from `first` up to but not including `end`.
struct Visible {
  int64_t first;
  int64_t end;
};

namespace softmax_detail {

inline void hide(float* scores, int count, int64_t begin, int64_t end) {
  for (int64_t at = std::max<int64_t>(begin, 0); at < std::min<int64_t>(end, count); ++at) {
    scores[at] = -INFINITY;
  }
}

// cap * tanh(score / cap), whose exponential must not overflow.
inline void soften(float* scores, int count, float cap) {
  const float rate = static_cast<float>(2 * M_LOG2E) / cap;
  for (int at = 0; at < count; at += kLanes) {
    const F32 power = simd::exp2(simd::min(simd::splat(100.0F), simd::load(scores + at) * rate));
    simd::store(scores + at, (power - 1) / (power + 1) * cap);
  }
}

// Turns scores into weights. Floats have range to spare, so the peak rises only when a score is far
// above it. That is rare, and so most spans need no sum or maximum across lanes.
OPKILN_ALWAYS_INLINE void weigh(const SoftmaxRows& rows, int row, float* scores, int count) {
  constexpr float kHeadroom = 16;
  F32 greatest = simd::splat(-INFINITY);
  for (int at = 0; at < count; at += kLanes)
    greatest = simd::max(simd::load(scores + at), greatest);
  if (simd::to_bits(greatest > rows.peak(row) + kHeadroom) != 0) {
    rows.raise_peak(row, simd::reduce_max(greatest));
  }
  const float peak = rows.peak(row);
  F32 totals = {};
  for (int at = 0; at < count; at += kLanes) {
    const F32 weights = simd::exp2(simd::load(scores + at) - peak);
    simd::store(scores + at, weights);
    totals += weights;
  }
  simd::store(rows.totals(row), simd::load(rows.totals(row)) + totals);
}

using Scores = float[kRowStride];

// An int8 cache's scales go into the scores, and then into the weights.
OPKILN_ALWAYS_INLINE void apply_key_scales(const int8_t* keys, int64_t size, int count,
                                           Scores* scores, int rows) {
  constexpr int64_t kCells = kScaleCells<int8_t>;
  for (int64_t at = 0; at < count; at += kLanes) {
    const int64_t lane = at % kKeyBlock;
    F32 scales;
    std::memcpy(&scales, keys + (at - lane) * (size + kCells) + size * kKeyBlock + lane * kCells,
                sizeof(scales));
    for (int r = 0; r < rows; ++r) simd::store(scores[r] + at, simd::load(scores[r] + at) * scales);
  }
}

OPKILN_ALWAYS_INLINE void apply_value_scales(const int8_t* values, int64_t size, int count,
                                             Scores* weights, int rows) {
  for (int64_t at = 0; at < count; at += kLanes) {
    F32 scales = {};
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      const int64_t own = std::min<int64_t>(at + lane, count - 1);
      scales[lane] = load_scale(values + own * (size + kScaleCells<int8_t>)+size);
    }
    for (int r = 0; r < rows; ++r)
      simd::store(weights[r] + at, simd::load(weights[r] + at) * scales);
  }
}

template <int Rows, class Cell>
__attribute__((noinline)) void stream(const SoftmaxRows rows, const Span<Cell>& all,
                                      int64_t following) {
  const Cell* keys = all.keys;
  const Cell* values = all.values;
  const int64_t size = rows.size;
  const int64_t pitch = size + kScaleCells<Cell>;
  alignas(64) float scores[Rows][kRowStride];
  const int64_t position_bytes = pitch * int64_t{sizeof(Cell)};
  for (int done = 0; done < all.count;
       done += kStreamedSpan, keys += kStreamedSpan * pitch, values += kStreamedSpan * pitch) {
    const KeysAndValues schedule(keys, values, kStreamedSpan * position_bytes,
                                 (all.count - done - kStreamedSpan + following) * position_bytes);
    auto scoring = Product<KeysAndValues>::with_keys(rows.queries, size, pitch, schedule);
    multiply_tile<Rows, kStreamedSpan / kLanes>(scoring, keys, scores[0]);
    if constexpr (kHasScales<Cell>) apply_key_scales(keys, size, kStreamedSpan, scores, Rows);
    OPKILN_UNROLL
    for (int r = 0; r < Rows; ++r) weigh(rows, r, scores[r], kStreamedSpan);
    if constexpr (kHasScales<Cell>) apply_value_scales(values, size, kStreamedSpan, scores, Rows);
    auto mixing = Product<KeysAndValues>::with_values(
        scores[0], kStreamedSpan, pitch, SoftmaxRows::state_size(rows.size), scoring.schedule);
    multiply_blocks<Rows>(mixing, values, rows.size / kKeyBlock, rows.states);
  }
}

}  // namespace softmax_detail

// Takes up to kFoldedRows rows and kRowStride positions, and prefetches as much from
// `upcoming_keys` on as the span has. `visible` is null if each row sees whole blocks and all of
// them. `soft_cap` is 0 for none.
template <class Cell>
void fold(const SoftmaxRows& rows, const Span<Cell>& span, const Visible* visible, float soft_cap,
          const Cell* upcoming_keys) {
  using namespace softmax_detail;
  decltype(&multiply<1, Cell>) product = nullptr;
  cpu::visit_count<kFoldedRows>(rows.count,
                                [&](auto count) { product = &multiply<count(), Cell>; });
  const auto padded = static_cast<int>(round_up(span.count, kKeyBlock));
  const int64_t pitch = rows.size + kScaleCells<Cell>;

  alignas(64) float scores[kFoldedRows][kRowStride];
  product(Product<OneRun>::with_keys(rows.queries, rows.size, pitch, OneRun(span.values)),
          span.keys, padded / kKeyBlock, scores[0]);
  if constexpr (kHasScales<Cell>)
    apply_key_scales(span.keys, rows.size, padded, scores, rows.count);
  for (int r = 0; soft_cap > 0 && r < rows.count; ++r) soften(scores[r], padded, soft_cap);
  for (int r = 0; visible != nullptr && r < rows.count; ++r) {
    hide(scores[r], padded, 0, visible[r].first);
    hide(scores[r], padded, std::min<int64_t>(visible[r].end, span.count), padded);
  }
  for (int r = 0; r < rows.count; ++r) weigh(rows, r, scores[r], padded);
  if constexpr (kHasScales<Cell>)
    apply_value_scales(span.values, rows.size, span.count, scores, rows.count);
  product(Product<OneRun>::with_values(scores[0], span.count, pitch,
                                       SoftmaxRows::state_size(rows.size), OneRun(upcoming_keys)),
          span.values, rows.size / kKeyBlock, rows.states);
}

// Prefetches the start of a run of `span.count` positions, which fold_streamed expects to be under
// way.
template <class Cell>
void start_streaming(const Span<Cell>& span, int pitch) {
  const int64_t position_bytes = pitch * int64_t{sizeof(Cell)};
  const int64_t first = std::min(span.count, kStreamedSpan) * position_bytes;
  const int64_t later = span.count * position_bytes - first;
  softmax_detail::KeysAndValues(span.keys, span.values, first, later).catch_up(span.keys);
}

// As fold, for decode, whose positions come from memory: up to kStreamedRows rows, and any multiple
// of kStreamedSpan, all visible. This thread will go on to the `following` positions after them.
template <class Cell>
void fold_streamed(const SoftmaxRows& rows, const Span<Cell>& span, int64_t following) {
  cpu::visit_count<kStreamedRows>(
      rows.count, [&](auto count) { softmax_detail::stream<count()>(rows, span, following); });
}

}  // namespace opkiln::ops::OPKILN_SIMD
