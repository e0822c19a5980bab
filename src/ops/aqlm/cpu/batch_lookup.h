#pragma once

#include "ops/aqlm/aqlm.h"

namespace opkiln::ops::OPKILN_SIMD {

// Whether multiply_by_batch_lookup takes this weight, and beats expanding it.
bool batch_lookup_pays(const AqlmWeight& weight, int64_t tokens);

Status multiply_by_batch_lookup(const AqlmLinearArgs& args, const AqlmWeight& weight,
                                Context& context);

}  // namespace opkiln::ops::OPKILN_SIMD
