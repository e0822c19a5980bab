#pragma once

#include "ops/linear/linear.h"
#include "ops/swiglu/swiglu.h"

namespace opkiln::ops {

enum class Activation : int32_t { kRelu, kGelu, kGeluTanh, kQuickGelu, kSilu };

// For the last three.
inline SigmoidSlope slope_of(Activation function) {
  SigmoidSlope slope(function == Activation::kGeluTanh ? GateActivation::kGeluTanh
                                                       : GateActivation::kSilu);
  if (function == Activation::kQuickGelu) slope.linear = 1.702F;
  return slope;
}

struct LinearActivationArgs : LinearArgs {
  Activation function = Activation::kRelu;
};

OPKILN_DECLARE_SIMD(Status linear_activation(const LinearActivationArgs& args, Context& context))

}  // namespace opkiln::ops
