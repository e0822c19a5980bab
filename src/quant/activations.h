// How activations are rounded. References and kernels share these rules.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "opkiln/packed_weight.h"

namespace opkiln::quant {

// x is about scale * (round(x * inverse) + zero, clamped to int8, - zero).
// A scale that is not finite carries a NaN or an infinity to that token's outputs.
struct Rounding {
  float scale;
  float inverse;
  float zero;

  OPKILN_HOST_DEVICE float to_int8(float x) const {
    return fminf(fmaxf(rintf(x * inverse) + zero, -128.0F), 127.0F);
  }
  OPKILN_HOST_DEVICE float apply(float x) const { return scale * (to_int8(x) - zero); }
};

// Below this, the inverse of a block's scale would overflow.
inline constexpr float kSmallestPeak = 128 * FLT_MIN;

// "int8": symmetric, for 32 values whose largest magnitude is `peak`.
OPKILN_HOST_DEVICE inline Rounding block_rounding(float peak) {
  return {peak / 127, peak > kSmallestPeak ? 127 / peak : 0, 0};
}

// "int8_per_token": torchao's asymmetric rule, for a token whose range is [low, high].
// low <= 0 <= high, or `high` is NaN.
OPKILN_HOST_DEVICE inline Rounding token_rounding(float low, float high) {
  const float step = (high - low) / 255;
  const float scale = step < FLT_MIN ? FLT_MIN : step;
  return {scale, 1 / scale, fminf(fmaxf(-128 - rintf(low / scale), -128.0F), 127.0F)};
}

}  // namespace opkiln::quant
