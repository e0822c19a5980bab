// Kernels for one token and the common forms of weight, which is most of decoding.
#pragma once

#include "quant/cpu/float_steps.h"
#include "quant/cpu/int8_steps.h"

namespace opkiln::quant::OPKILN_SIMD {

// Writes sums[stream][row], for kMostStreams whatever their count.
template <class Step>
using TokenKernel = void(const PackedMatrix& weights, const Streams& streams, const Step* x,
                         float* sums);

// Null if `weights` has another form.
TokenKernel<Int8Step>* int8_token_kernel(const PackedMatrix& weights, Isa isa);
TokenKernel<FloatStep>* float_token_kernel(const PackedMatrix& weights);

// As stream_weights, with one of these kernels.
template <class Step, class Finish>
void stream_token(const PackedMatrix& weights, const StepGrid<Step>& x, const FloatRows& y,
                  TokenKernel<Step>* kernel, Context& context, const Finish& finish) {
  const auto multiply = [&](const Streams& streams, float* sums) {
    kernel(weights, streams, x.steps, sums);
  };
  share_rows(weights, y, 1, kMostStreams, 1, context, multiply, finish);
}

}  // namespace opkiln::quant::OPKILN_SIMD
