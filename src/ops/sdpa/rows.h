// What the kernels for few and for many queries share.
#pragma once

#include "opkiln/simd/exp.h"
#include "ops/sdpa/sdpa.h"

namespace opkiln::ops::OPKILN_SIMD {

// Each query streams the keys and values from where they lie.
Status sdpa_by_rows(const SdpaArgs& args, Context& context);

// Converts `count` elements from `at` on. A bool becomes what it adds to a score.
void read_floats(const TensorView& tensor, int64_t at, int64_t count, float* values);

void write_floats(const TensorView& tensor, int64_t at, int64_t count, const float* values);

// As masked_fill does, -infinity hides even a NaN.
OPKILN_ALWAYS_INLINE simd::F32 biased(simd::F32 score, simd::F32 bias) {
  return bias == -INFINITY ? bias : score + bias;
}

// What to subtract from scores whose greatest is `most`. If all are masked, they stay -infinity.
OPKILN_ALWAYS_INLINE simd::F32 shift_for(simd::F32 most) {
  return most == -INFINITY ? simd::F32{} : most;
}

// The factor log2(e) can't go into the scale: a mask of float's lowest value would overflow.
OPKILN_ALWAYS_INLINE simd::F32 softmax_weight(simd::F32 score, simd::F32 shift) {
  return simd::exp2((score - shift) * 1.44269504F);
}

}  // namespace opkiln::ops::OPKILN_SIMD
