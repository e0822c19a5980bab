#include "ops/swiglu/swiglu.h"

#include <cinttypes>
#include <cmath>

namespace opkiln::ops {
namespace {

Status check_swiglu(const SwigluArgs& args, Context& /*context*/) {
  OPKILN_REQUIRE(args.gate_and_up.size(-1) % 2 == 0,
                 "gate_and_up must have an even number of columns, got %" PRId64,
                 args.gate_and_up.size(-1));
  return Status::success();
}

double activate(GateActivation activation, double x) {
  if (activation == GateActivation::kSilu) return x / (1 + std::exp(-x));
  return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

}  // namespace

Status swiglu_reference(const SwigluArgs& args, Context& context) {
  const int64_t width = args.y.size(-1);
  context.parallel_ranges(args.y.numel(), 4096, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t at = index + index / width * width;
      const double gate = load_float(args.gate_and_up.data, args.y.dtype, at);
      const double up = load_float(args.gate_and_up.data, args.y.dtype, at + width);
      store_float(args.y.data, args.y.dtype, index,
                  static_cast<float>(activate(args.activation, gate) * up));
    }
  });
  return Status::success();
}

OPKILN_OP(_swiglu, SwigluArgs) {
  op.doc("activation(gate) * up: SwiGLU, or GeGLU.");
  op.input(&SwigluArgs::gate_and_up, "gate_and_up", "[..., W]", kFloats,
           "The gates, then the ups.");
  op.choice(&SwigluArgs::activation, "activation", "silu|gelu_tanh", "Applied to the gates.")
      .defaults_to("'silu'");
  op.output(&SwigluArgs::y, "y", "[..., W / 2]", dtype_of("gate_and_up"), "The products.");
  op.check(check_swiglu);
  op.kernel(Device::kCpu, swiglu_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(swiglu));
}

}  // namespace opkiln::ops
