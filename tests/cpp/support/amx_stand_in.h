#pragma once

#include "ops/linear/linear.h"

namespace opkiln::testing {

struct AmxLinearArgs : ops::LinearArgs {
  bool from_float_panels = false;
};

OPKILN_DECLARE_SIMD(Status amx_linear(const AmxLinearArgs& args, Context& context))

}  // namespace opkiln::testing
