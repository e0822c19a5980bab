#pragma once

#include <optional>

#include "opkiln/op.h"
#include "opkiln/packed_weight.h"
#include "quant/activations.h"

namespace opkiln::ops {

struct LinearArgs : quant::PackedWeightArgs {
  TensorView x;
  std::optional<TensorView> bias;
  quant::Activations activations = quant::Activations::kFloat;
  TensorView y;
};

struct LinearBackwardArgs : quant::PackedWeightArgs {
  TensorView grad_y;
  TensorView grad_x;
};

OPKILN_DECLARE_SIMD(Status linear(const LinearArgs& args, Context& context))
OPKILN_DECLARE_SIMD(Status linear_backward(const LinearBackwardArgs& args, Context& context))

}  // namespace opkiln::ops
