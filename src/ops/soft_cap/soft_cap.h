#pragma once

#include "opkiln/op.h"

namespace opkiln::ops {

struct SoftCapArgs {
  TensorView x;
  double cap = 1;
  TensorView y;
};

OPKILN_DECLARE_SIMD(Status soft_cap(const SoftCapArgs& args, Context& context))

}  // namespace opkiln::ops
