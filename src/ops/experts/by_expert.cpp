// One expert's product is too small to share among threads at a token or two, and there are many.
// So there is one parallel region, and each worker runs whole products on its own.
#include <algorithm>
#include <atomic>
#include <cinttypes>

#include "kernels/cpu/blocking.h"
#include "ops/experts/experts.h"

namespace opkiln::ops {
namespace {

constexpr int64_t kMostGroupTokens = 256;
// A group is cut between strips, which are whole panels of every kernel.
constexpr int64_t kStripRows = 64;
// Reading and unpacking a weight takes about as long as multiplying it by this many tokens.
constexpr int64_t kReadingCost = 8;

// One thread of a parallel region, and its part of the scratch.
class Worker final : public Context {
 public:
  Worker(Isa isa, char* memory, int64_t bytes) : isa_(isa), next_(memory), left_(bytes) {}

  int threads() const override { return 1; }
  void* stream() const override { return nullptr; }
  void set_count(int64_t /*rows*/) override {}
  Isa isa() const override { return isa_; }
  bool ran_short() const { return left_ < 0; }

 private:
  void* borrow(int64_t bytes) override {
    bytes = round_up(bytes, kScratchAlignment);
    left_ -= bytes;
    if (ran_short()) return nullptr;
    next_ += bytes;
    return next_ - bytes;
  }
  void run_workers(int /*workers*/, void* data, Work work) override { work(data, 0); }

  Isa isa_;
  char* next_;
  int64_t left_;
};

// A pair is a token with one of its experts: an element of `experts`, and a row of `y`.
struct Group {
  int64_t expert;
  const int64_t* pairs;
  int64_t count;
  int64_t start;  // The cost of the groups before it.

  int64_t strip_cost() const { return count + kReadingCost; }
};

const void* skip(const void* data, DType dtype, int64_t elements) {
  return data == nullptr ? nullptr : static_cast<const char*>(data) + elements * size_of(dtype);
}

// `first` starts a tile.
quant::PackedWeight rows_of(quant::PackedWeight weight, int64_t first, int64_t count) {
  const int64_t groups = first * weight.groups;
  weight.codes = weight.tile(first / quant::kTileRows, 0);
  weight.scales = skip(weight.scales, weight.scale_dtype, groups);
  weight.offsets = skip(weight.offsets, weight.offset_dtype, groups);
  if (weight.zeros != nullptr) weight.zeros += groups;
  weight.super_scales = skip(weight.super_scales, weight.super_dtype,
                             first * weight.super_groups * weight.super_factors());
  weight.rows = static_cast<int>(count);
  return weight;
}

TensorView matrix_at(char* data, DType dtype, int64_t rows, int64_t columns) {
  TensorView view;
  view.data = data;
  view.dtype = dtype;
  view.rank = 2;
  view.sizes[0] = rows;
  view.sizes[1] = view.strides[0] = columns;
  view.strides[1] = 1;
  return view;
}

class Product {
 public:
  Product(const ExpertLinearArgs& args, Matmul* matmul) : args_(args), matmul_(matmul) {}

  Status run(Context& context) {
    OPKILN_TRY(group_pairs(context));
    OPKILN_TRY(check_permutations());
    // A product asks for its scratch as it runs. If this is too little, it all starts again.
    int64_t bytes = most_tokens_ == 1
                        ? 12 * args_.in_features + 4096
                        : (most_tokens_ + 32) * (12 * args_.in_features + 4 * rows_) + (1 << 20);
    for (;; bytes *= 4) {
      bool ran_short = false;
      const Status status = run_tasks(round_up(bytes, 4096), ran_short, context);
      if (!ran_short) return status;
    }
  }

 private:
  // A counting sort, which keeps the tokens of each expert in order.
  Status group_pairs(Context& context) {
    const int64_t* const experts = args_.experts.as<int64_t>();
    const int64_t count = args_.experts.numel();
    int64_t* ends = nullptr;
    int64_t* pairs = nullptr;
    OPKILN_TRY(context.scratch(ends, args_.expert_count + 1));
    OPKILN_TRY(context.scratch(pairs, count));
    OPKILN_TRY(
        context.scratch(groups_, std::min(count, args_.expert_count + count / kMostGroupTokens)));
    std::fill_n(ends, args_.expert_count + 1, 0);
    for (int64_t pair = 0; pair < count; ++pair) ++ends[experts[pair] + 1];
    for (int64_t expert = 0; expert < args_.expert_count; ++expert)
      ends[expert + 1] += ends[expert];
    for (int64_t pair = 0; pair < count; ++pair) pairs[ends[experts[pair]]++] = pair;

    for (int64_t expert = 0, first = 0; expert < args_.expert_count; ++expert) {
      while (first < ends[expert]) {
        const int64_t left = ends[expert] - first;
        const int64_t tokens = ceil_div(left, ceil_div(left, kMostGroupTokens));
        const Group& group = groups_[group_count_++] = {expert, pairs + first, tokens, cost_};
        cost_ += strips_ * group.strip_cost();
        most_tokens_ = std::max(most_tokens_, tokens);
        first += tokens;
      }
    }
    return Status::success();
  }

  // Only those that will be read.
  Status check_permutations() const {
    for (int64_t index = 0; args_.permutations && index < group_count_; ++index) {
      const int32_t* order = permutation_of(groups_[index].expert);
      const auto is_feature = [&](int32_t it) { return it >= 0 && it < args_.in_features; };
      OPKILN_REQUIRE(std::all_of(order, order + args_.in_features, is_feature),
                     "permutations must be from 0 to %" PRId64, args_.in_features - 1);
    }
    return Status::success();
  }

  const int32_t* permutation_of(int64_t expert) const {
    return args_.permutations->as<int32_t>() + expert * args_.in_features;
  }

  Status run_tasks(int64_t bytes, bool& ran_short, Context& context) const {
    char* memory = nullptr;
    OPKILN_TRY(context.scratch(memory, bytes * context.threads()));
    const int64_t strip_bytes = args_.in_features * args_.bits * kStripRows / 8;
    const cpu::ShrinkingTasks tasks(cost_, strip_bytes / (1 + kReadingCost) + 1, context.threads());
    const Isa isa = context.isa();
    Status failure = Status::success();
    std::atomic<bool> has_failed = false;
    context.parallel_for(tasks.count(), [&](int64_t task, int index) {
      const auto [begin, end] = tasks.range(task);
      const auto starts_later = [](int64_t cost, const Group& it) { return cost < it.start; };
      const Group* group =
          std::upper_bound(groups_, groups_ + group_count_, begin, starts_later) - 1;
      for (; group != groups_ + group_count_ && group->start < end && !has_failed; ++group) {
        Worker worker(isa, memory + index * bytes, bytes);
        const Status status = multiply(*group, row_at(*group, begin), row_at(*group, end), worker);
        if (status.ok() || has_failed.exchange(true)) continue;
        failure = status;
        ran_short = worker.ran_short();
      }
    });
    return failure;
  }

  // Where a task that starts or ends at `cost` cuts a group's rows.
  int64_t row_at(const Group& group, int64_t cost) const {
    const int64_t done = std::max<int64_t>(cost - group.start, 0);
    return std::min(ceil_div(done, group.strip_cost()) * kStripRows, rows_);
  }

  Status multiply(const Group& group, int64_t first_row, int64_t end_row, Worker& worker) const {
    const int64_t rows = end_row - first_row;
    if (rows == 0) return Status::success();
    const int64_t first = group.expert * rows_ + first_row;
    quant::PackedWeight weight = rows_of(weight_, first, rows);
    if (args_.permutations) weight.permutation = permutation_of(group.expert);
    std::optional<TensorView> bias;
    if (args_.bias) {
      const DType dtype = args_.bias->dtype;
      bias = matrix_at(args_.bias->as<char>() + first * size_of(dtype), dtype, 1, rows);
    }

    const DType dtype = args_.x.dtype;
    const int64_t input_bytes = args_.in_features * size_of(dtype);
    const int64_t output_bytes = rows * size_of(dtype);
    const int64_t pairs_per_input = args_.x.rank == 2 ? args_.experts.size(1) : 1;
    const auto input = [&](int64_t at) {
      return args_.x.as<char>() + group.pairs[at] / pairs_per_input * input_bytes;
    };
    const auto output = [&](int64_t at) {
      return args_.y.as<char>() + (group.pairs[at] * rows_ + first_row) * size_of(dtype);
    };
    const auto product = [&](char* x, char* y) {
      return matmul_(matrix_at(x, dtype, group.count, args_.in_features), weight, bias,
                     args_.activations, matrix_at(y, dtype, group.count, rows), worker);
    };
    if (group.count == 1) return product(input(0), output(0));

    char* x = nullptr;
    char* y = nullptr;
    OPKILN_TRY(worker.scratch(x, group.count * input_bytes));
    OPKILN_TRY(worker.scratch(y, group.count * output_bytes));
    for (int64_t at = 0; at < group.count; ++at) {
      std::copy_n(input(at), input_bytes, x + at * input_bytes);
    }
    OPKILN_TRY(product(x, y));
    for (int64_t at = 0; at < group.count; ++at) {
      std::copy_n(y + at * output_bytes, output_bytes, output(at));
    }
    return Status::success();
  }

  const ExpertLinearArgs& args_;
  Matmul* const matmul_;
  const quant::PackedWeight weight_{args_};
  const int64_t rows_ = args_.y.size(2);  // Of each expert.
  const int64_t strips_ = ceil_div(rows_, kStripRows);
  Group* groups_ = nullptr;
  int64_t group_count_ = 0;
  int64_t cost_ = 0;
  int64_t most_tokens_ = 0;
};

}  // namespace

Status multiply_by_expert(const ExpertLinearArgs& args, Matmul* matmul, Context& context) {
  return args.y.numel() == 0 ? Status::success() : Product(args, matmul).run(context);
}

}  // namespace opkiln::ops
