#pragma once

#include "ops/aqlm/aqlm.h"

namespace opkiln::ops::OPKILN_SIMD {

// Whether multiply_directly takes this weight and this many tokens.
bool suits_direct(const AqlmWeight& weight, int64_t tokens);

Status multiply_directly(const AqlmLinearArgs& args, const AqlmWeight& weight, Context& context);

}  // namespace opkiln::ops::OPKILN_SIMD
