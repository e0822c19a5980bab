#pragma once

#include "quant/cpu/int8_steps.h"

namespace opkiln::quant::OPKILN_SIMD {

// The kernel for one token and the common forms of weight, which is most of decoding. It takes
// whole rows of tiles. Null if `weights` has another form.
StreamKernel<Int8Step>* int8_token_kernel(const TileMatrix& weights);

}  // namespace opkiln::quant::OPKILN_SIMD
