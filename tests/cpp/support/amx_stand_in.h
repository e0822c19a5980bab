#pragma once

#include "ops/linear/linear.h"
#include "ops/sdpa/sdpa.h"

namespace opkiln::testing {

struct AmxLinearArgs : ops::LinearArgs {
  bool from_float_panels = false;
};

OPKILN_DECLARE_SIMD(Status amx_linear(const AmxLinearArgs& args, Context& context))
OPKILN_DECLARE_SIMD(Status amx_sdpa(const ops::SdpaArgs& args, Context& context))

}  // namespace opkiln::testing
