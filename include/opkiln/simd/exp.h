// Exponentials of vectors.
#pragma once

#include <initializer_list>

#include "opkiln/simd.h"

namespace opkiln::simd {
inline namespace OPKILN_SIMD {

// To about 2 ulp. It is 0 below -87, stops growing at 88, and keeps NaN.
OPKILN_ALWAYS_INLINE F32 exp(F32 x) {
  const F32 bounded = min(splat(88.0F), max(splat(-87.0F), x));
  const I32 power = round_to_int(bounded * 1.44269504F);
  // ln 2 in two parts, the first short enough for its product to be exact.
  const F32 whole = to_float(power);
  const F32 rest = fma(whole, splat(2.12194440e-4F), fma(whole, splat(-0.693359375F), bounded));
  F32 series = splat(1.0F / 5040);
  OPKILN_UNROLL
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = fma(series, rest, splat(term));
  }
  const auto scale = bit_cast<F32>((bit_cast<U32>(power) + 127) << 23);
  return x < -87.0F ? F32{} : series * scale;
}

// 2 to the power x, to about 2 ulp, in half of exp's instructions. It is 0 from -127 down, and
// keeps NaN. x must be at most 127.
OPKILN_ALWAYS_INLINE F32 exp2(F32 x) {
  // Adding this rounds to a whole number, and leaves a float's exponent field in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  const F32 bounded = max(splat(-127.0F), x);
  const F32 rounded = bounded + kRounder;
  const F32 rest = bounded - (rounded - kRounder);
  F32 series = splat(0.00132647274F);
  OPKILN_UNROLL
  for (const float term : {0.00967151297F, 0.0555073375F, 0.240222421F, 0.693146978F, 1.0F}) {
    series = fma(series, rest, splat(term));
  }
  return series * bit_cast<F32>(bit_cast<U32>(rounded) << 23);
}

}  // namespace OPKILN_SIMD
}  // namespace opkiln::simd
