#include <cmath>
#include <limits>

#include "ops/aten/aten.h"

namespace opkiln::ops {
namespace {

struct PoolArgs {
  TensorView x;
  IntList kernel_size;
  IntList stride;
  IntList padding;
  IntList dilation;
  IntList output_size;
  TensorView y;
  TensorView indices;
};

Status check_pool(const PoolArgs& args, Context& /*context*/) {
  OPKILN_REQUIRE(args.kernel_size.size == 3 && args.stride.size == 3 && args.padding.size == 3 &&
                     args.dilation.size == 3,
                 "kernel_size, stride, padding and dilation must each have 3 values");
  return Status::success();
}

// The part of a window that is inside x, along one axis.
struct Window {
  Window(const PoolArgs& args, int axis, int64_t output)
      : step(args.dilation[axis]),
        begin(output * args.stride[axis] - args.padding[axis]),
        end(std::min(begin + (args.kernel_size[axis] - 1) * step + 1, args.x.size(axis - 3))) {
    if (begin < 0) begin += round_up(-begin, step);
  }

  int64_t step;
  int64_t begin;
  int64_t end;
};

template <class T>
void pool_rows(const PoolArgs& args, int64_t begin, int64_t end) {
  using Limits = std::numeric_limits<Widened<T>>;
  const int64_t height = args.x.size(-2);
  const int64_t width = args.x.size(-1);
  for (int64_t row = begin; row < end; ++row) {
    const int64_t plane = row / args.output_size[1];
    const T* x = args.x.as<T>() + plane / args.output_size[0] * args.x.size(-3) * height * width;
    const Window deep(args, 0, plane % args.output_size[0]);
    const Window down(args, 1, row % args.output_size[1]);
    for (int64_t column = 0; column < args.output_size[2]; ++column) {
      const Window across(args, 2, column);
      Widened<T> best = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
      int64_t where = (deep.begin * height + down.begin) * width + across.begin;
      for (int64_t d = deep.begin; d < deep.end; d += deep.step) {
        for (int64_t h = down.begin; h < down.end; h += down.step) {
          const int64_t line = (d * height + h) * width;
          for (int64_t at = line + across.begin; at < line + across.end; at += across.step) {
            const Widened<T> value = x[at];
            const bool wins = value > best || std::isnan(value);
            best = wins ? value : best;
            where = wins ? at : where;
          }
        }
      }
      args.y.as<T>()[row * args.output_size[2] + column] = T(best);
      args.indices.as<int64_t>()[row * args.output_size[2] + column] = where;
    }
  }
}

Status max_pool3d(const PoolArgs& args, Context& context) {
  const auto run = visit_number(args.x.dtype, [](auto zero) { return &pool_rows<decltype(zero)>; });
  context.parallel_ranges(args.y.rows(), kAtenGrain / 8 / (args.y.size(-1) + 1),
                          [&](int64_t begin, int64_t end) { run(args, begin, end); });
  return Status::success();
}

}  // namespace

OPKILN_OP(_max_pool3d, PoolArgs) {
  constexpr int64_t kMost = 1 << 30;
  op.doc("The maximum of each window of a volume. A NaN wins.");
  op.input(&PoolArgs::x, "x", "[..., D, H, W]", kNumbers, "The volumes.");
  op.scalar(&PoolArgs::kernel_size, "kernel_size", "A window's sides.").range(1, kMost);
  op.scalar(&PoolArgs::stride, "stride", "From one window to the next.").range(1, kMost);
  op.scalar(&PoolArgs::padding, "padding", "How far before x the first starts.").range(0, kMost);
  op.scalar(&PoolArgs::dilation, "dilation", "The steps within a window.").range(1, kMost);
  op.scalar(&PoolArgs::output_size, "output_size", "The windows along each axis.")
      .range(0, kMost)
      .symbolic();
  const char* shape = "[..., output_size[0], output_size[1], output_size[2]]";
  op.output(&PoolArgs::y, "y", shape, dtype_of("x"), "The maxima.");
  op.output(&PoolArgs::indices, "indices", shape, DType::kInt64, "Where each is in its volume.")
      .constant();
  op.check(check_pool);
  op.kernel(Device::kCpu, max_pool3d);
}

}  // namespace opkiln::ops
