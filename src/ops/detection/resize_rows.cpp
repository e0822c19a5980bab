#include <algorithm>

#include "opkiln/op.h"
#include "ops/real.h"

namespace opkiln::ops {
namespace {

struct ResizeRowsArgs {
  TensorView x;
  int64_t rows = 0;
  int64_t least = 0;
  TensorView y;
};

Status resize_rows(const ResizeRowsArgs& args, Context& context) {
  const int64_t bytes = args.y.numel() * size_of(args.y.dtype);
  const int64_t kept = std::min(args.x.numel() * size_of(args.x.dtype), bytes);
  context.parallel_ranges(kept, 1 << 20, [&](int64_t begin, int64_t end) {
    std::copy(args.x.as<char>() + begin, args.x.as<char>() + end, args.y.as<char>() + begin);
  });
  std::fill(args.y.as<char>() + kept, args.y.as<char>() + bytes, 0);
  return Status::success();
}

}  // namespace

OPKILN_OP(_resize_rows, ResizeRowsArgs) {
  op.doc("Drops the last rows, or adds rows of zeros. It spares a delegate an empty batch.");
  op.input(&ResizeRowsArgs::x, "x", "[N, ...]", kReals, "The rows.");
  op.scalar(&ResizeRowsArgs::rows, "rows", "How many to give.").range(0, INT64_MAX).symbolic();
  op.scalar(&ResizeRowsArgs::least, "least", "The fewest to give.").range(0, INT64_MAX);
  op.output(&ResizeRowsArgs::y, "y", "[max(rows, least), ...]", dtype_of("x"), "The result.");
  op.kernel(Device::kCpu, resize_rows);
}

}  // namespace opkiln::ops
