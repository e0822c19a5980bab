#include "ops/erfinv/erfinv.h"

namespace opkiln::ops {
namespace {

template <bool Backward>
Status map_elements(const ErfinvArgs& args, Context& context) {
  visit_real(args.x.dtype, [&](auto zero) {
    using T = decltype(zero);
    context.parallel_ranges(args.x.numel(), 4096, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        args.result.as<T>()[index] = erfinv_element<Backward>(
            args.x.as<T>()[index], Backward ? args.grad_y.as<T>()[index] : zero);
      }
    });
  });
  return Status::success();
}

}  // namespace

Status erfinv_reference(const ErfinvArgs& args, Context& context) {
  return map_elements<false>(args, context);
}

Status erfinv_backward_reference(const ErfinvArgs& args, Context& context) {
  return map_elements<true>(args, context);
}

OPKILN_OP(erfinv, ErfinvArgs) {
  op.doc("The inverse error function, within 3 units in the last place in float32.");
  op.input(&ErfinvArgs::x, "x", "[...]", kReals, "Values from -1 to 1.").batchable();
  op.output(&ErfinvArgs::result, "y", "[...]", dtype_of("x"),
            "Infinite at -1 and 1, and NaN beyond.");
  op.backward("_erfinv_backward");
  op.stands_for("aten::erfinv");
  op.stands_for("aten::special_erfinv");
  op.kernel(Device::kCpu, erfinv_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(erfinv));
}

// From x rather than y: the slope would magnify y's rounding up to 30 times.
OPKILN_OP(_erfinv_backward, ErfinvArgs) {
  op.doc("The gradient of erfinv's x.");
  op.input(&ErfinvArgs::x, "x", "[...]", kReals, "What erfinv took.").batchable();
  op.input(&ErfinvArgs::grad_y, "grad_y", "[...]", dtype_of("x"), "The gradient of its result.")
      .batchable();
  op.output(&ErfinvArgs::result, "grad_x", "[...]", dtype_of("x"), "The gradient of x.");
  op.kernel(Device::kCpu, erfinv_backward_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(erfinv_backward));
}

}  // namespace opkiln::ops
