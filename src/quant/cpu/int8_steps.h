// Activations rounded to int8, in the order of the weights' quads.
#pragma once

#include <cstdint>

#include "quant/activations.h"
#include "quant/cpu/streaming.h"

namespace opkiln::quant::OPKILN_SIMD {

// A step's dot products are whole numbers, which Arm has as floats. dot/neon.h says why.
#if defined(__x86_64__)
using Start = int32_t;
using StepDots = I32;
inline constexpr Start kNoStart = 0;
OPKILN_ALWAYS_INLINE F32 as_floats(StepDots dots) { return simd::to_float(dots); }
#else
using Start = float;
using StepDots = F32;
inline constexpr Start kNoStart = -0x1.8p23F;
OPKILN_ALWAYS_INLINE F32 as_floats(StepDots dots) { return dots; }
#endif

struct Int8Step {
  int32_t quads[kQuads];
  float scale;  // Times the unit of any table.
  Start start;  // Added to each dot product, which takes the zero point off the codes.
  float sum;    // Of the rounded values: what an offset multiplies.
};

template <bool Starts>
OPKILN_ALWAYS_INLINE Start start_of(const Int8Step& step) {
  return Starts ? step.start : kNoStart;
}

// `zero_point` is that of the codes as the dot product sees them.
struct StepWriter {
  const FloatRows& x;
  const TileMatrix& weights;
  const StepGrid<Int8Step>& grid;
  int zero_point;
  // A step of half a tile gets four full quads, rather than eight half-empty ones: quad q + 4 fills
  // the gaps of quad q.
  bool joins_quads;

  void round_blocks(int64_t token, int64_t slot) const;

  // The steps get the bare int8 values; the caller applies the rounding's scale and zero.
  Rounding round_token(int64_t token, int64_t slot) const;

  // A token of ones, whose product is the sum of each row of weights.
  void write_ones(int64_t slot) const;
};

}  // namespace opkiln::quant::OPKILN_SIMD
