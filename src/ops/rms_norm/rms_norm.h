#pragma once

#include <optional>

#include "opkiln/op.h"

namespace opkiln::ops {

struct RmsNormArgs {
  TensorView x;
  std::optional<TensorView> residual;
  TensorView weight;
  double eps = 0;
  TensorView normed;
  TensorView sum;
};

Status rms_norm_reference(const RmsNormArgs& args, Context& context);
Status rms_norm_cuda(const RmsNormArgs& args, Context& context);
OPKILN_DECLARE_SIMD(Status rms_norm(const RmsNormArgs& args, Context& context))

}  // namespace opkiln::ops
