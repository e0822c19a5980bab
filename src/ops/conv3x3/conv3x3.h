#pragma once

#include "opkiln/op.h"

namespace opkiln::ops {

struct Conv3x3Args {
  static constexpr int kPanel = 16;  // The outputs that lie side by side in `weight`.

  TensorView x;
  TensorView weight;
  TensorView bias;
  bool relu = false;
  TensorView y;
};

OPKILN_DECLARE_SIMD(Status conv3x3(const Conv3x3Args& args, Context& context))

}  // namespace opkiln::ops
