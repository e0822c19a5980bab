#pragma once

#include <optional>

#include "opkiln/op.h"

namespace opkiln::ops {

struct LayerNormArgs {
  TensorView x;
  std::optional<TensorView> residual;
  std::optional<TensorView> weight;
  std::optional<TensorView> bias;
  double eps = 0;
  TensorView normed;
  TensorView sum;
};

OPKILN_DECLARE_SIMD(Status layer_norm(const LayerNormArgs& args, Context& context))

}  // namespace opkiln::ops
