// How attention is shared among threads. Prefill gives each task a block of rows. Decode has few
// rows, so it gives each task a part of the positions, and merges the parts. All of a step's runs
// of one kind share the threads at once.
#include "ops/attention/attention.h"

#include <algorithm>
#include <atomic>
#include <new>

#include "ops/attention/run_attention.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

constexpr int64_t kMostPartPositions = 768;
constexpr int64_t kFewestSplitPositions = 128;
constexpr int kPrefillSpan = 128;  // Its rows share the fixed costs of a long span.

using Counter = std::atomic<int64_t>;

// How decode cuts each head's positions. That depends on nothing else, so the result is the same
// at every thread count.
struct Parts {
  int64_t first;
  int64_t length;
  int64_t count;

  template <class Cell>
  explicit Parts(const RunAttention<Cell>& run) : first(run.first_needed(0)) {
    const int64_t all = run.end() - first;
    const int64_t wanted =
        all < kFewestSplitPositions ? 1 : round_up(ceil_div(all, kMostPartPositions), 2);
    length = round_up(ceil_div(all, wanted), kStreamedSpan);
    count = ceil_div(all, length);
  }

  int64_t start_of(int64_t part) const { return first + part * length; }
};

// Runs whose tasks are numbered one after the other.
template <class Cell>
class Tasks {
 public:
  struct Share {
    RunAttention<Cell> run;
    int64_t first_task;
    int64_t end_task;
  };

  Status reserve(Context& context, int64_t runs) { return context.scratch(shares_, runs); }
  void add(const RunAttention<Cell>& run, int64_t tasks) {
    new (shares_ + runs_++) Share{run, count_, count_ + tasks};
    count_ += tasks;
  }

  int64_t count() const { return count_; }
  const Share& share_of(int64_t task) const {
    return *std::partition_point(shares_, shares_ + runs_,
                                 [&](const Share& share) { return share.end_task <= task; });
  }

 private:
  Share* shares_ = nullptr;
  int64_t runs_ = 0;
  int64_t count_ = 0;
};

template <class Cell>
class Attention {
 public:
  explicit Attention(const AttentionArgs& args)
      : args_(args), shape_(args), state_size_(SoftmaxRows::state_size(shape_.size)) {}

  Status run(Context& context) {
    const Runs runs(args_.position, shape_.tokens);
    OPKILN_TRY(context.scratch(workspaces_, workspace_size() * context.threads()));
    for (Tasks<Cell>* tasks : {&appends_, &blocks_, &parts_}) {
      OPKILN_TRY(tasks->reserve(context, runs.size()));
    }
    int64_t token = 0;
    for (const Run& run : runs) {
      if (run.tokens > 0) plan(RunAttention<Cell>(args_, shape_, run, token));
      token += run.tokens;
    }
    if (blocks_.count() > 0) prefill(context);
    return parts_.count() > 0 ? decode(context) : Status::success();
  }

 private:
  void plan(const RunAttention<Cell>& run) {
    if (run.end() - run.start() == 1 && run.rows() <= kBlockRows) {
      parts_.add(run, shape_.key_heads * Parts(run).count);
      decoded_positions_ += run.end() - run.first_needed(0);
      return;
    }
    // Whole blocks, so that no two threads write to one line of keys.
    appends_.add(run, ceil_div(run.end(), kKeyBlock) - run.start() / kKeyBlock);
    blocks_.add(run, shape_.key_heads * ceil_div(run.rows(), kBlockRows));
  }

  void prefill(Context& context) const {
    context.parallel_for(appends_.count(), [&](int64_t task, int /*worker*/) {
      const auto& [run, first_task, end_task] = appends_.share_of(task);
      const int64_t first = (run.start() / kKeyBlock + task - first_task) * kKeyBlock;
      for (int head = 0; head < shape_.key_heads; ++head)
        run.append(head, first, first + kKeyBlock);
    });
    context.parallel_for(blocks_.count(), [&](int64_t task, int worker) {
      const auto& [run, first_task, end_task] = blocks_.share_of(task);
      const int64_t blocks = (end_task - first_task) / shape_.key_heads;
      const auto head = static_cast<int>((task - first_task) / blocks);
      // The last rows see the most keys, so they go first.
      const int64_t first_row = (blocks - 1 - (task - first_task) % blocks) * kBlockRows;
      const SoftmaxRows rows = run.begin_rows(head, first_row, workspace(worker));
      run.template attend<kPrefillSpan>(head, first_row, rows, run.first_needed(first_row),
                                        run.position_of(first_row + rows.count - 1) + 1);
      for (int row = 0; row < rows.count; ++row) run.write(head, first_row + row, rows, row);
    });
  }

  Status decode(Context& context) {
    const int64_t count = parts_.count();
    OPKILN_TRY(context.scratch(states_, count * part_states()));
    OPKILN_TRY(context.scratch(finished_, count));
    for (int64_t task = 0; task < count; ++task) new (finished_ + task) Counter(0);

    // Parts that follow each other go to one thread, whose reading then never stops.
    const int64_t bytes =
        decoded_positions_ * shape_.key_heads * shape_.pitch * 2 * int64_t{sizeof(Cell)};
    const cpu::ShrinkingTasks ranges(count, bytes / count, context.threads());
    context.parallel_for(ranges.count(), [&](int64_t index, int worker) {
      auto [task, end] = ranges.range(index);
      while (task < end) task = decode_head(task, end, worker);
    });
    return Status::success();
  }

  // Does the tasks from `task` that are one head's, up to `end_task`, and returns the next. The
  // thread that finishes a head's last part merges them, while most are still in its cache.
  int64_t decode_head(int64_t task, int64_t end_task, int worker) const {
    const auto& share = parts_.share_of(task);
    const RunAttention<Cell>& run = share.run;
    const Parts parts(run);
    const auto key_head = static_cast<int>((task - share.first_task) / parts.count);
    const int64_t own = share.first_task + key_head * parts.count;
    const int64_t end_part = std::min(end_task - own, parts.count);
    const int64_t stop = std::min(parts.start_of(end_part), run.end());
    run.start_stream(key_head, parts.start_of(task - own), stop);
    const SoftmaxRows rows = run.begin_rows(key_head, 0, workspace(worker));
    float* states = states_ + own * part_states();
    for (int64_t part = task - own; part < end_part; ++part) {
      const int64_t end = std::min(parts.start_of(part + 1), stop);
      run.append(key_head, parts.start_of(part), end);
      run.stream(key_head, rows, parts.start_of(part), end, stop);
      std::copy_n(rows.states, part_states(), states + part * part_states());
      rows.reset();
    }
    if ((finished_[own] += own + end_part - task) == parts.count) {
      cpu::OPKILN_SIMD::prefetch(states, 0, parts.count * part_states() * int64_t{sizeof(float)});
      const SoftmaxRows all{nullptr, states, shape_.size,
                            static_cast<int>(parts.count) * rows.count};
      for (int row = 0; row < rows.count; ++row) {
        for (int from = row + rows.count; from < all.count; from += rows.count)
          all.merge(row, from);
        run.write(key_head, row, all, row);
      }
    }
    return own + end_part;
  }

  int64_t part_states() const { return int64_t{shape_.group} * state_size_; }
  int64_t workspace_size() const {
    return cpu::worker_pitch<float>(std::min<int64_t>(shape_.rows(), kBlockRows) *
                                    (kRowStride + state_size_));
  }
  float* workspace(int worker) const { return workspaces_ + worker * workspace_size(); }

  const AttentionArgs& args_;
  const AttentionShape shape_;
  const int state_size_;
  Tasks<Cell> appends_;
  Tasks<Cell> blocks_;
  Tasks<Cell> parts_;
  int64_t decoded_positions_ = 0;
  float* workspaces_ = nullptr;
  float* states_ = nullptr;      // [part][row]
  Counter* finished_ = nullptr;  // At each head's first part: how many of its parts are.
};

}  // namespace

Status attention(const AttentionArgs& args, Context& context) {
  if (args.y.numel() == 0) return Status::success();
  return args.has_int8_cache() ? Attention<int8_t>(args).run(context)
                               : Attention<Float16>(args).run(context);
}

}  // namespace opkiln::ops::OPKILN_SIMD
