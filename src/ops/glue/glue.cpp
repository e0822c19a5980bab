#include "ops/glue/glue.h"

#include <algorithm>

#include "ops/glue/one_sequence.h"
#include "ops/indices.h"
#include "ops/runs.h"

namespace opkiln::ops {
namespace {

constexpr int64_t kTaskBytes = 1 << 18;

int64_t row_bytes(const TensorView& tensor) { return tensor.size(-1) * size_of(tensor.dtype); }

// Calls body(row, where that row of `y` starts) for each row.
template <class Body>
void for_each_row(const TensorView& y, Context& context, const Body& body) {
  const int64_t bytes = row_bytes(y);
  if (bytes == 0) return;
  context.parallel_ranges(y.rows(), kTaskBytes / bytes, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row, y.as<char>() + row * bytes);
  });
}

char* copy_row(const TensorView& source, int64_t row, char* target) {
  return std::copy_n(source.as<char>() + row * row_bytes(source), row_bytes(source), target);
}

Status check_take_rows(const TakeRowsArgs& args, Context& /*context*/) {
  return check_indices("indices", args.indices, args.x.size(0));
}

Status take_rows(const TakeRowsArgs& args, Context& context) {
  const auto* indices = args.indices.as<int64_t>();
  for_each_row(args.rows, context,
               [&](int64_t row, char* target) { copy_row(args.x, indices[row], target); });
  return Status::success();
}

Status check_take_columns(const TakeColumnsArgs& args, Context& /*context*/) {
  OPKILN_REQUIRE(args.first + args.count <= args.x.size(-1),
                 "first + count must be at most %" PRId64 ", got %" PRId64, args.x.size(-1),
                 args.first + args.count);
  return Status::success();
}

Status take_columns(const TakeColumnsArgs& args, Context& context) {
  const int64_t skipped = args.first * size_of(args.x.dtype);
  for_each_row(args.y, context, [&](int64_t row, char* target) {
    std::copy_n(args.x.as<char>() + row * row_bytes(args.x) + skipped, row_bytes(args.y), target);
  });
  return Status::success();
}

Status concatenate(const ConcatenateArgs& args, Context& context) {
  for_each_row(args.y, context, [&](int64_t row, char* target) {
    copy_row(args.right, row, copy_row(args.left, row, target));
  });
  return Status::success();
}

Status add(const AddArgs& args, Context& context) {
  const DType dtype = args.y.dtype;
  context.parallel_ranges(args.y.numel(), kTaskBytes / 16, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      store_float(args.y.data, dtype, at,
                  load_float(args.left.data, dtype, at) + load_float(args.right.data, dtype, at));
    }
  });
  return Status::success();
}

Status scale(const ScaleArgs& args, Context& context) {
  const auto factor = static_cast<float>(args.factor);
  context.parallel_ranges(args.y.numel(), kTaskBytes / 16, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      store_float(args.y.data, args.dtype, at, load_float(args.x.data, args.x.dtype, at) * factor);
    }
  });
  return Status::success();
}

Status check_take_runs(const TakeRunsArgs& args, Context& /*context*/) {
  OPKILN_TRY(check_runs(args.position, args.tokens.size(0), INT64_MAX));
  return check_indices("rows", args.rows, args.tokens.size(0));
}

Status take_runs(const TakeRunsArgs& args, Context& /*context*/) {
  const Runs runs(args.position, args.tokens.size(0));
  for (int64_t at = 0; at < args.rows.size(0); ++at) {
    int64_t row = args.rows.as<int64_t>()[at];
    args.kept.as<int64_t>()[at] = args.tokens.as<int64_t>()[row];
    const Run* run = runs.begin();
    for (; row >= run->tokens; ++run) row -= run->tokens;
    static_cast<Run*>(args.runs.data)[at] = {run->slot, run->position + row, 1};
  }
  return Status::success();
}

Status one_sequence(const OneSequenceArgs& args, Context& /*context*/) {
  std::copy_n(args.tokens.as<int64_t>(), args.flat.numel(), args.flat.as<int64_t>());
  *args.last.as<int64_t>() = args.flat.numel() - 1;
  return Status::success();
}

}  // namespace

OPKILN_OP(_take_rows, TakeRowsArgs) {
  op.doc("Copies chosen rows of a matrix.");
  op.input(&TakeRowsArgs::x, "x", "[N, D]", kFloats, "The matrix.");
  op.input(&TakeRowsArgs::indices, "indices", "[...]", DType::kInt64,
           "The rows to read. One out of range is an error on the CPU, and gives zeros on a GPU.");
  op.output(&TakeRowsArgs::rows, "rows", "[..., D]", dtype_of("x"), "One row for each index.");
  op.check(check_take_rows);
  op.kernel(Device::kCpu, take_rows);
}

OPKILN_OP(_take_runs, TakeRunsArgs) {
  op.doc("Makes a step of some of a step's tokens, each a run of its own.");
  op.input(&TakeRunsArgs::tokens, "tokens", "[T]", DType::kInt64, "The step's tokens.");
  op.input(&TakeRunsArgs::position, "position", "[...]", DType::kInt64, kRunsDoc);
  op.input(
      &TakeRunsArgs::rows, "rows", "[N]", DType::kInt64,
      "Which to keep. One that no run holds is an error on the CPU. On a GPU it gets slot -1.");
  op.output(&TakeRunsArgs::kept, "kept", "[N]", DType::kInt64, "Those tokens.");
  op.output(&TakeRunsArgs::runs, "runs", "[N, 3]", DType::kInt64, "Their runs.");
  op.check(check_take_runs);
  op.kernel(Device::kCpu, take_runs);
}

OPKILN_OP(_take_columns, TakeColumnsArgs) {
  op.doc("Copies a range of the last dimension.");
  op.input(&TakeColumnsArgs::x, "x", "[..., D]", kFloats, "The values.");
  op.scalar(&TakeColumnsArgs::first, "first", "The first column to copy.").range(0, INT32_MAX);
  op.scalar(&TakeColumnsArgs::count, "count", "How many columns.").range(0, INT32_MAX);
  op.output(&TakeColumnsArgs::y, "y", "[..., count]", dtype_of("x"), "Those columns.");
  op.check(check_take_columns);
  op.kernel(Device::kCpu, take_columns);
}

OPKILN_OP(_concatenate, ConcatenateArgs) {
  op.doc("Joins two tensors along their last dimension.");
  op.input(&ConcatenateArgs::left, "left", "[..., L]", kFloats, "The first columns.");
  op.input(&ConcatenateArgs::right, "right", "[..., R]", dtype_of("left"), "The rest.");
  op.output(&ConcatenateArgs::y, "y", "[..., L + R]", dtype_of("left"), "Both.");
  op.kernel(Device::kCpu, concatenate);
}

OPKILN_OP(_add, AddArgs) {
  op.doc("Adds two tensors of one shape.");
  op.input(&AddArgs::left, "left", "[...]", kFloats, "The first terms.");
  op.input(&AddArgs::right, "right", "[...]", dtype_of("left"), "The second terms.");
  op.output(&AddArgs::y, "y", "[...]", dtype_of("left"), "The sums.");
  op.kernel(Device::kCpu, add);
}

OPKILN_OP(_scale, ScaleArgs) {
  op.doc("Multiplies each element by a factor in float32, and casts the product.");
  op.input(&ScaleArgs::x, "x", "[...]", kFloats, "The values.");
  op.scalar(&ScaleArgs::factor, "factor", "What to multiply by.");
  op.dtype(&ScaleArgs::dtype, "dtype", kFloats, "The dtype of the result.");
  op.output(&ScaleArgs::y, "y", "[...]", dtype_of("dtype"), "The products.");
  op.kernel(Device::kCpu, scale);
}

OPKILN_OP(_one_sequence, OneSequenceArgs) {
  op.doc("Turns the tokens that ExecuTorch's text runner passes into a flat batch.");
  op.input(&OneSequenceArgs::tokens, "tokens", "[1, T]", DType::kInt64, "One sequence's.");
  op.output(&OneSequenceArgs::flat, "flat", "[T]", DType::kInt64, "The same tokens.");
  op.output(&OneSequenceArgs::last, "last", "[1]", DType::kInt64, "The index of the last.");
  op.kernel(Device::kCpu, one_sequence);
}

}  // namespace opkiln::ops
