// How attention is shared among threads. Prefill gives each task a block of rows. Decode has few
// rows, so it gives each task a part of the positions, and merges the parts. A task rotates its own
// queries, since moving them between cores costs more than that.
#include "ops/attention/attention.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <new>

#include "kernels/cpu/float_rows.h"
#include "ops/attention/running_softmax.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using cpu::OPKILN_SIMD::FloatRows;

constexpr int kBlockRows = 48;
constexpr int64_t kMostPartPositions = 768;
constexpr int64_t kFewestSplitPositions = 128;
// Prefill shares the fixed costs of a long span. Decode waits for memory, which is faster when keys
// and values alternate in short spans, as two streams.
constexpr int kPrefillSpan = 128;
constexpr int kDecodeSpan = std::max(32, 4 * kLanes);

using Counter = std::atomic<int64_t>;

// How decode cuts each head's positions.
struct Parts {
  int64_t first;
  int64_t length;
  int64_t count;
  float* states = nullptr;      // [head][part][row]
  Counter* finished = nullptr;  // Parts of each head.

  Parts(int64_t first, int64_t end) : first(first) {
    const int64_t all = end - first;
    const int64_t wanted =
        all < kFewestSplitPositions ? 1 : round_up(ceil_div(all, kMostPartPositions), 2);
    length = round_up(ceil_div(all, wanted), kStreamedSpan);
    count = ceil_div(all, length);
  }

  int64_t start_of(int64_t part) const { return first + part * length; }
};

class Attention {
 public:
  explicit Attention(const AttentionArgs& args)
      : args_(args),
        shape_(args),
        start_(*args.position.as<int64_t>()),
        end_(start_ + shape_.tokens),
        query_scale_(static_cast<float>(args.scale / args.key_scale * M_LOG2E)),
        value_scale_(static_cast<float>(args.value_scale)),
        state_size_(SoftmaxRows::state_size(shape_.size)),
        span_(shape_.tokens > 1 ? kPrefillSpan : kDecodeSpan) {}

  Status run(Context& context) {
    OPKILN_TRY(context.scratch(workspaces_, workspace_size() * context.threads()));
    return shape_.rows() > kBlockRows ? run_by_rows(context) : run_by_positions(context);
  }

 private:
  Status run_by_rows(Context& context) const {
    // Whole blocks, so that no two threads write to one line of keys.
    const int64_t first_block = start_ / kKeyBlock;
    context.parallel_for(ceil_div(end_, kKeyBlock) - first_block, [&](int64_t index, int) {
      const int64_t first = (first_block + index) * kKeyBlock;
      for (int head = 0; head < shape_.key_heads; ++head) append(head, first, first + kKeyBlock);
    });

    const int64_t blocks = ceil_div(shape_.rows(), kBlockRows);
    context.parallel_for(shape_.key_heads * blocks, [&](int64_t task, int worker) {
      const auto head = static_cast<int>(task / blocks);
      // The last rows see the most keys, so they go first.
      const int64_t first_row = (blocks - 1 - task % blocks) * kBlockRows;
      const SoftmaxRows rows = begin_rows(head, first_row, worker);
      attend(head, first_row, rows, first_needed(first_row),
             position_of(first_row + rows.count - 1) + 1);
      for (int row = 0; row < rows.count; ++row) write(head, first_row + row, rows, row);
    });
    return Status::success();
  }

  // The parts depend only on the positions, so the result is the same at every thread count.
  Status run_by_positions(Context& context) const {
    Parts parts(first_needed(0), end_);
    const int64_t tasks = shape_.key_heads * parts.count;
    OPKILN_TRY(context.scratch(parts.states, shape_.rows() * state_size_ * tasks));
    OPKILN_TRY(context.scratch(parts.finished, shape_.key_heads));
    for (int head = 0; head < shape_.key_heads; ++head) new (parts.finished + head) Counter(0);

    // Parts that follow each other go to one thread, whose reading then never stops.
    const int64_t part_bytes = 2 * parts.length * shape_.size * int64_t{sizeof(Float16)};
    const cpu::ShrinkingTasks runs(tasks, part_bytes, context.threads());
    context.parallel_for(runs.count(), [&](int64_t run, int worker) {
      const auto [begin, end] = runs.range(run);
      for (int64_t head = begin / parts.count; head * parts.count < end; ++head) {
        const int64_t own = head * parts.count;
        run_parts(parts, static_cast<int>(head), std::max<int64_t>(begin - own, 0),
                  std::min(end - own, parts.count), worker);
      }
    });
    return Status::success();
  }

  // The thread that finishes a head's last part merges them, while most are still in its cache.
  void run_parts(const Parts& parts, int key_head, int64_t first_part, int64_t end_part,
                 int worker) const {
    const int64_t stop = std::min(parts.start_of(end_part), end_);
    start_streaming(span_of(key_head, parts.start_of(first_part), stop), shape_.size);
    const SoftmaxRows rows = begin_rows(key_head, 0, worker);
    const int64_t part_states = shape_.rows() * state_size_;
    float* states = parts.states + key_head * parts.count * part_states;
    for (int64_t part = first_part; part < end_part; ++part) {
      const int64_t end = std::min(parts.start_of(part + 1), stop);
      append(key_head, parts.start_of(part), end);
      attend_part(key_head, rows, parts.start_of(part), end, stop);
      std::copy_n(rows.states, part_states, states + part * part_states);
      rows.reset();
    }
    if ((parts.finished[key_head] += end_part - first_part) < parts.count) return;
    cpu::OPKILN_SIMD::prefetch(states, 0, parts.count * part_states * int64_t{sizeof(float)});
    merge(key_head, states, static_cast<int>(parts.count));
  }

  int64_t workspace_size() const {
    return cpu::worker_pitch<float>(std::min<int64_t>(shape_.rows(), kBlockRows) *
                                    (kRowStride + state_size_));
  }
  int64_t position_of(int64_t row) const { return start_ + row / shape_.group; }
  int64_t first_needed(int64_t row) const {
    return shape_.first_visible(position_of(row)) / kKeyBlock * kKeyBlock;
  }

  void load_head(int64_t token, int head, float* values) const {
    FloatRows(args_.qkv).load(token, shape_.input_at(0, head), shape_.size, values);
  }

  void rotate(int64_t token, int head, const std::optional<TensorView>& norm, float scale,
              float* __restrict rotated) const {
    float x[kMaxHeadSize];
    load_head(token, head, x);
    if (norm) {
      F32 squares = {};
      FloatRows(*norm).load(0, 0, shape_.size, rotated);
      for (int d = 0; d < shape_.size; d += kLanes) {
        squares = simd::fma(simd::load(x + d), simd::load(x + d), squares);
        simd::store(x + d, simd::load(x + d) * simd::load(rotated + d));
      }
      scale /= std::sqrt(simd::reduce_sum(squares) / shape_.size + static_cast<float>(args_.eps));
    }
    const int half = shape_.size / 2;
    const float* cosines = args_.angles.as<float>() + token * shape_.size;
    const float* sines = cosines + half;
    for (int d = 0; d < half; ++d) {
      rotated[d] = (x[d] * cosines[d] - x[half + d] * sines[d]) * scale;
      rotated[half + d] = (x[half + d] * cosines[d] + x[d] * sines[d]) * scale;
    }
  }

  // Adds to the cache those of this call's tokens whose positions are in [begin, end).
  void append(int key_head, int64_t begin, int64_t end) const {
    float values[kMaxHeadSize];
    Float16 key[kMaxHeadSize];
    for (int64_t at = std::max(begin, start_); at < std::min(end, end_); ++at) {
      Float16* keys = args_.key_cache.as<Float16>() + shape_.key_at(key_head, at);
      // A key is spread over all the lines of its block, and stores would wait for them in turn.
      if (at == start_)
        cpu::OPKILN_SIMD::prefetch(keys, 0, shape_.size * kKeyBlock * sizeof(Float16));
      rotate(at - start_, shape_.heads + key_head, args_.key_norm,
             static_cast<float>(args_.key_scale), values);
      for (int d = 0; d < shape_.size; d += kLanes) simd::store(key + d, simd::load(values + d));
      for (int d = 0; d < shape_.size; ++d) keys[d * kKeyBlock] = key[d];

      load_head(at - start_, shape_.heads + shape_.key_heads + key_head, values);
      Float16* cached = args_.value_cache.as<Float16>() + shape_.value_at(key_head, at);
      for (int d = 0; d < shape_.size; d += kLanes) {
        simd::store(cached + d, simd::load(values + d) * value_scale_);
      }
    }
  }

  SoftmaxRows begin_rows(int key_head, int64_t first_row, int worker) const {
    float* queries = workspaces_ + worker * workspace_size();
    const auto count = static_cast<int>(std::min<int64_t>(kBlockRows, shape_.rows() - first_row));
    for (int64_t row = first_row; row < first_row + count; ++row) {
      rotate(row / shape_.group, static_cast<int>(key_head * shape_.group + row % shape_.group),
             args_.query_norm, query_scale_, queries + (row - first_row) * kRowStride);
    }
    const SoftmaxRows rows{queries, queries + count * kRowStride, shape_.size, count};
    rows.reset();
    return rows;
  }

  Span span_of(int key_head, int64_t first, int64_t end) const {
    const int64_t offset = shape_.value_at(key_head, first);
    return {args_.key_cache.as<Float16>() + offset, args_.value_cache.as<Float16>() + offset,
            static_cast<int>(end - first)};
  }

  // Folds the positions in [begin, end) into `rows`. Each span stays in L1 for all of them.
  void attend(int key_head, int64_t first_row, const SoftmaxRows& rows, int64_t begin,
              int64_t end) const {
    int64_t positions[kBlockRows];
    for (int row = 0; row < rows.count; ++row) positions[row] = position_of(first_row + row);
    for (int64_t first = begin; first < end; first += span_) {
      for (int row = 0; row < rows.count; row += kFoldedRows) {
        const SoftmaxRows some = rows.slice(row, kFoldedRows);
        const int64_t last = positions[row + some.count - 1];
        const Span span = span_of(key_head, first, std::min({end, last + 1, first + span_}));
        if (span.count <= 0) continue;
        const bool is_edge = span.count % kKeyBlock != 0 || first < shape_.first_visible(last) ||
                             first + span.count - 1 > positions[row];
        Visible visible[kFoldedRows];
        for (int r = 0; is_edge && r < some.count; ++r) {
          const int64_t position = positions[row + r];
          visible[r] = {shape_.first_visible(position) - first, position + 1 - first};
        }
        const bool moves_on = row + kFoldedRows >= rows.count && first + span_ < end;
        fold(some, span, is_edge ? visible : nullptr,
             span.keys + (moves_on ? int64_t{span_} * shape_.size : 0));
      }
    }
  }

  // Streams the positions that every row sees. This thread will read on until `stop`.
  void attend_part(int key_head, const SoftmaxRows& rows, int64_t begin, int64_t end,
                   int64_t stop) const {
    const int64_t first = std::max(begin, round_up(shape_.first_visible(end_ - 1), kKeyBlock));
    const int64_t count = (std::min(end, start_ + 1) - first) / kStreamedSpan * kStreamedSpan;
    if (rows.count > kStreamedRows || count <= 0) return attend(key_head, 0, rows, begin, end);
    attend(key_head, 0, rows, begin, first);
    fold_streamed(rows, span_of(key_head, first, first + count), stop - first - count);
    attend(key_head, 0, rows, first + count, end);
  }

  void merge(int key_head, float* states, int parts) const {
    const auto count = static_cast<int>(shape_.rows());
    const SoftmaxRows all{nullptr, states, shape_.size, parts * count};
    for (int row = 0; row < count; ++row) {
      for (int source = row + count; source < all.count; source += count) all.merge(row, source);
      write(key_head, row, all, row);
    }
  }

  void write(int key_head, int64_t row, const SoftmaxRows& rows, int index) const {
    rows.normalize(index);
    rows.scale(index, simd::splat(1 / value_scale_));
    FloatRows(args_.y).store(row / shape_.group, shape_.output_at(key_head, row % shape_.group),
                             shape_.size, rows.sum(index));
  }

  const AttentionArgs& args_;
  const AttentionShape shape_;
  const int64_t start_;
  const int64_t end_;
  const float query_scale_;
  const float value_scale_;
  const int state_size_;
  const int span_;
  float* workspaces_ = nullptr;
};

}  // namespace

Status attention(const AttentionArgs& args, Context& context) {
  return args.y.numel() == 0 ? Status::success() : Attention(args).run(context);
}

}  // namespace opkiln::ops::OPKILN_SIMD
