#pragma once

#include "ops/aqlm/aqlm.h"

namespace opkiln::ops::OPKILN_SIMD {

// Whether multiply_by_lookup takes this weight, and beats the other kernels for this many tokens.
bool lookup_pays(const AqlmWeight& weight, int64_t tokens);

Status multiply_by_lookup(const AqlmLinearArgs& args, const AqlmWeight& weight, Context& context);

}  // namespace opkiln::ops::OPKILN_SIMD
