#pragma once

#include "ops/linear/linear.h"

namespace opkiln::ops {

enum class Activation : int32_t { kRelu, kGelu, kGeluTanh, kQuickGelu, kSilu };

struct LinearActivationArgs : LinearArgs {
  Activation function = Activation::kRelu;
};

OPKILN_DECLARE_SIMD(Status linear_activation(const LinearActivationArgs& args, Context& context))

}  // namespace opkiln::ops
