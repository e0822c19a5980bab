#include "ops/linear_activation/linear_activation.h"

#include <cmath>

#include "quant/matmul.h"

namespace opkiln::ops {
namespace {

double activate(Activation function, double x) {
  switch (function) {
    case Activation::kRelu:
      return x < 0 ? 0 : x;
    case Activation::kGelu:
      return x / 2 * std::erfc(-x / std::sqrt(2.0));
    case Activation::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case Activation::kQuickGelu:
      return x / (1 + std::exp(-1.702 * x));
    case Activation::kSilu:
      break;
  }
  return x / (1 + std::exp(-x));
}

Status linear_activation_reference(const LinearActivationArgs& args, Context& context) {
  const TensorView& y = args.y;
  OPKILN_TRY(quant::matmul_reference(args.x, quant::PackedWeight(args), args.bias, args.activations,
                                     y, context));
  context.parallel_ranges(y.numel(), 4096, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      const double value = activate(args.function, load_float(y.data, y.dtype, at));
      store_float(y.data, y.dtype, at, static_cast<float>(value));
    }
  });
  return Status::success();
}

}  // namespace

OPKILN_OP(_linear_activation, LinearActivationArgs) {
  using Args = LinearActivationArgs;
  op.doc("linear, with an activation function applied to its result in place.");
  op.input(&Args::x, "x", "[..., in_features]", kFloats, "As for linear.");
  op.choice(&Args::function, "function", "relu|gelu|gelu_tanh|quick_gelu|silu",
            "Applied to each product.");
  op.input(&Args::bias, "bias", "[out_features]", kFloats, "As for linear.");
  op.choice(&Args::activations, "activations", quant::kActivationNames, "As for linear.");
  quant::declare_packed_weight(op);
  op.output(&Args::y, "y", "[..., out_features]", dtype_of("x"), "function(x w^T + bias).");
  op.kernel(Device::kCpu, linear_activation_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(linear_activation));
}

}  // namespace opkiln::ops
