// What the CPU's and the GPU's kernels share, so that they draw the same token.
//
// Weights are summed in a fixed order: in float within a block, as four interleaved sums, then in
// double within a span of blocks, and then over the spans.
#pragma once

#include <cstdint>

#include "opkiln/macros.h"

namespace opkiln::ops::draw {

inline constexpr int kLanes = 4;
inline constexpr int kBlock = 64;  // Tokens.
inline constexpr int kSpan = 64;   // Blocks.

// 2 to the power x, as simd::exp2 computes it. It is 0 from kLeastExponent down, so no product is
// subnormal.
inline constexpr float kLeastExponent = -100;
inline constexpr float kRounder = 0x1.8p23F + 127;
struct Exp2Series {
  float terms[6] = {0.00132647274F, 0.00967151297F, 0.0555073375F, 0.240222421F, 0.693146978F, 1};
};

// Turns a difference of scores into an exponent of 2.
OPKILN_HOST_DEVICE inline float exponent_scale(double temperature) {
  const double scale = 1.4426950408889634 / temperature;
  return static_cast<float>(scale < 1e-30 ? 1e-30 : scale > 1e30 ? 1e30 : scale);
}

// 53 bits of two of MT19937's numbers, taken by hand: the standard's distributions differ from
// library to library.
OPKILN_HOST_DEVICE inline double uniform_of(uint64_t first, uint64_t second) {
  return static_cast<double>((first >> 5) << 26 | second >> 6) * 0x1p-53;
}

OPKILN_HOST_DEVICE inline int64_t end_of_span(int64_t span, int64_t blocks) {
  return blocks < (span + 1) * kSpan ? blocks : (span + 1) * kSpan;
}

OPKILN_HOST_DEVICE inline double mass_of_span(const float* masses, int64_t span, int64_t blocks) {
  double sum = 0;
  for (int64_t at = span * kSpan; at < end_of_span(span, blocks); ++at) sum += masses[at];
  return sum;
}

// Lays the sizes of [begin, end) end to end, and makes `target` relative to the one that it is in.
// Where rounding leaves some of the target over, the last that is not empty takes it.
template <class SizeOf>
OPKILN_HOST_DEVICE int64_t locate(double& target, int64_t begin, int64_t end,
                                  const SizeOf& size_of) {
  int64_t found = begin;
  double before = 0;
  for (int64_t at = begin; at < end; ++at) {
    const double size = size_of(at);
    if (size <= 0) continue;
    found = at;
    target -= before;
    before = size;
    if (target < before) break;
  }
  return found;
}

}  // namespace opkiln::ops::draw
