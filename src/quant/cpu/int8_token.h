// Kernels for one token and the common forms of weight, which is most of decoding.
#pragma once

#include "quant/cpu/int8_steps.h"

namespace opkiln::quant::OPKILN_SIMD {

// Writes sums[stream][row], for kMostStreams whatever their count.
using TokenKernel = void(const PackedMatrix& weights, const Streams& streams, const Int8Step* x,
                         float* sums);

// Null if `weights` has another form.
TokenKernel* int8_token_kernel(const PackedMatrix& weights);

}  // namespace opkiln::quant::OPKILN_SIMD
