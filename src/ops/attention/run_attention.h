// Attention for one run of tokens, in pieces that any thread can take. A piece rotates its own
// queries, since moving them between cores costs more than that.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/cpu/float_rows.h"
#include "ops/attention/running_softmax.h"

namespace opkiln::ops::OPKILN_SIMD {

inline constexpr int kBlockRows = 48;

// A row is one query head of one of the run's tokens, numbered as AttentionShape numbers them.
// Spans begin at multiples of their length, so a row's bits depend neither on the rows beside it,
// nor on where its pages lie.
template <class Cell>
class RunAttention {
 public:
  RunAttention(const AttentionArgs& args, const AttentionShape& shape, const Run& run,
               int64_t first_token)
      : args_(args),
        shape_(shape),
        places_(args, run.slot),
        first_token_(first_token),
        start_(run.position),
        end_(run.position + run.tokens) {}

  int64_t start() const { return start_; }
  int64_t end() const { return end_; }
  int64_t rows() const { return (end_ - start_) * shape_.group; }
  int64_t position_of(int64_t row) const { return start_ + row / shape_.group; }
  int64_t first_needed(int64_t row) const {
    return shape_.first_visible(position_of(row)) / kStreamedSpan * kStreamedSpan;
  }

  // Adds to the cache those of the run's tokens whose positions are in [begin, end).
  void append(int key_head, int64_t begin, int64_t end) const {
    float values[kMaxHeadSize];
    for (int64_t at = std::max(begin, start_); !args_.only_reads && at < std::min(end, end_);
         ++at) {
      const int64_t place = places_(at);
      // A key is spread over all the lines of its block, and stores would wait for them in turn.
      if (at == start_) {
        cpu::OPKILN_SIMD::prefetch(keys() + shape_.key_at(key_head, place), 0,
                                   shape_.pitch * kKeyBlock * sizeof(Cell));
      }
      rotate(at, shape_.heads + key_head, args_.key_norm, args_.key_scale, values);
      store_key(key_head, place, values);

      load_head(at, shape_.heads + shape_.key_heads + key_head, values);
      const float scale = static_cast<float>(args_.value_scale) /
                          (args_.norms_values ? root_mean_square(values) : 1);
      store_value(args_.value_cache.as<Cell>() + shape_.value_at(key_head, place), values, scale);
    }
  }

  // Up to kBlockRows rows that have seen nothing yet.
  SoftmaxRows begin_rows(int key_head, int64_t first_row, float* workspace) const {
    const auto count = static_cast<int>(std::min<int64_t>(kBlockRows, rows() - first_row));
    for (int64_t row = first_row; row < first_row + count; ++row) {
      const int64_t at = position_of(row);
      const double scale = args_.scale * args_.query_gain(at) / args_.key_scale * M_LOG2E;
      rotate(at, head_of(key_head, row), args_.query_norm, scale,
             workspace + (row - first_row) * kRowStride);
    }
    const SoftmaxRows begun{workspace, workspace + count * kRowStride, shape_.size, count};
    begun.reset();
    return begun;
  }

  // Folds the positions in [begin, end) into `rows`. Each span stays in L1 for all of them.
  template <int SpanLength>
  void attend(int key_head, int64_t first_row, const SoftmaxRows& rows, int64_t begin,
              int64_t end) const {
    static_assert(kPage % SpanLength == 0);
    const auto soft_cap = static_cast<float>(args_.soft_cap.value_or(0) * M_LOG2E);
    int64_t positions[kBlockRows];
    for (int row = 0; row < rows.count; ++row) positions[row] = position_of(first_row + row);
    for (int64_t first = begin, next = 0; first < end; first = next) {
      next = std::min(round_up(first + 1, SpanLength), end);
      for (int row = 0; row < rows.count; row += kFoldedRows) {
        const SoftmaxRows some = rows.slice(row, kFoldedRows);
        const int64_t last = positions[row + some.count - 1];
        const Span<Cell> span = span_of(key_head, first, std::min(next, last + 1));
        if (span.count <= 0) continue;
        const bool is_edge = span.count % kKeyBlock != 0 || first < shape_.first_visible(last) ||
                             first + span.count - 1 > positions[row];
        Visible visible[kFoldedRows];
        for (int r = 0; is_edge && r < some.count; ++r) {
          const int64_t position = positions[row + r];
          visible[r] = {shape_.first_visible(position) - first, position + 1 - first};
        }
        const bool moves_on = row + kFoldedRows >= rows.count && next < end;
        fold(some, span, is_edge ? visible : nullptr, soft_cap,
             moves_on ? span_of(key_head, next, end).keys : span.keys);
      }
    }
  }

  // Prefetches for the first `stream` of a thread that will read from `begin` to `stop`.
  void start_stream(int key_head, int64_t begin, int64_t stop) const {
    start_streaming(span_of(key_head, begin, places_.adjacent_until(begin, stop)), shape_.pitch);
  }

  // As `attend`, for a lone token, whose positions come from memory.
  void stream(int key_head, const SoftmaxRows& rows, int64_t begin, int64_t end,
              int64_t stop) const {
    // Memory is faster when keys and values alternate in short spans, as two streams.
    constexpr int kSpan = std::max(32, 4 * kLanes);
    int64_t first = std::max(begin, round_up(shape_.first_visible(start_), kStreamedSpan));
    const int64_t whole = end / kStreamedSpan * kStreamedSpan;
    if (rows.count > kStreamedRows || args_.soft_cap || whole <= first) {
      return attend<kSpan>(key_head, 0, rows, begin, end);
    }
    attend<kSpan>(key_head, 0, rows, begin, first);
    while (first < whole) {
      const int64_t gap = places_.adjacent_until(first, stop);
      const int64_t next = std::min(gap, whole);
      fold_streamed(rows, span_of(key_head, first, next), gap - next);
      if (next == gap && gap < stop) start_stream(key_head, gap, stop);
      first = next;
    }
    attend<kSpan>(key_head, 0, rows, whole, end);
  }

  // Finishes `row`, which is `index` in `rows`.
  void write(int key_head, int64_t row, const SoftmaxRows& rows, int index) const {
    const int head = head_of(key_head, row);
    if (args_.sinks) rows.add_sink(index, args_.sinks->as<float>()[head] * float{M_LOG2E});
    rows.normalize(index);
    rows.scale(index, simd::splat(static_cast<float>(1 / args_.value_scale)));
    FloatRows(args_.y).store(token_at(position_of(row)), int64_t{head} * shape_.size, shape_.size,
                             rows.sum(index));
  }

 private:
  using FloatRows = cpu::OPKILN_SIMD::FloatRows;

  int64_t token_at(int64_t position) const { return first_token_ + position - start_; }
  int head_of(int key_head, int64_t row) const {
    return key_head * shape_.group + static_cast<int>(row % shape_.group);
  }

  Span<Cell> span_of(int key_head, int64_t first, int64_t end) const {
    const int64_t offset = shape_.value_at(key_head, places_(first));
    return {keys() + offset, args_.value_cache.as<Cell>() + offset, static_cast<int>(end - first)};
  }

  Cell* keys() const { return args_.key_cache.as<Cell>(); }

  void store_key(int key_head, int64_t place, const float* x) const {
    Cell* cells = keys() + shape_.key_at(key_head, place);
    if constexpr (kHasScales<Cell>) {
      round_to_int8(x, shape_.size, cells, kKeyBlock,
                    keys() + shape_.key_scale_at(key_head, place));
    } else {
      Cell key[kMaxHeadSize];
      for (int d = 0; d < shape_.size; d += kLanes) simd::store(key + d, simd::load(x + d));
      for (int64_t d = 0; d < shape_.size; ++d) cells[d * kKeyBlock] = key[d];
    }
  }

  void store_value(Cell* cells, float* x, float scale) const {
    if constexpr (kHasScales<Cell>) {
      for (int d = 0; d < shape_.size; ++d) x[d] *= scale;
      round_to_int8(x, shape_.size, cells, 1, cells + shape_.size);
    } else {
      for (int d = 0; d < shape_.size; d += kLanes)
        simd::store(cells + d, simd::load(x + d) * scale);
    }
  }

  void load_head(int64_t position, int head, float* values) const {
    FloatRows(args_.qkv).load(token_at(position), shape_.input_at(0, head), shape_.size, values);
  }

  float root_mean_square(const float* x) const {
    F32 squares = {};
    for (int d = 0; d < shape_.size; d += kLanes) {
      squares = simd::fma(simd::load(x + d), simd::load(x + d), squares);
    }
    return std::sqrt(simd::reduce_sum(squares) / shape_.size + static_cast<float>(args_.eps));
  }

  void rotate(int64_t position, int head, const std::optional<TensorView>& norm, double factor,
              float* __restrict rotated) const {
    float x[kMaxHeadSize];
    auto scale = static_cast<float>(factor);
    load_head(position, head, x);
    if (norm) {
      scale /= root_mean_square(x);
      FloatRows(*norm).load(0, 0, shape_.size, rotated);
      for (int d = 0; d < shape_.size; d += kLanes) {
        simd::store(x + d, simd::load(x + d) * simd::load(rotated + d));
      }
    }
    const auto pairs = static_cast<int>(args_.angles.size(2));
    const float* cosines = args_.angles.as<float>() + 2 * token_at(position) * pairs;
    const float* sines = cosines + pairs;
    for (int d = 0; d < pairs; ++d) {
      rotated[d] = (x[d] * cosines[d] - x[pairs + d] * sines[d]) * scale;
      rotated[pairs + d] = (x[pairs + d] * cosines[d] + x[d] * sines[d]) * scale;
    }
    for (int d = 2 * pairs; d < shape_.size; ++d) rotated[d] = x[d] * scale;
  }

  const AttentionArgs& args_;
  const AttentionShape& shape_;
  const Places places_;
  const int64_t first_token_;
  const int64_t start_;
  const int64_t end_;
};

}  // namespace opkiln::ops::OPKILN_SIMD
