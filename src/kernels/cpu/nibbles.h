// Nibbles as floats with no shift: each is masked where it lies, and the value that it multiplies
// is divided by the same power of two beforehand.
#pragma once

#include "opkiln/simd.h"

namespace opkiln::cpu::OPKILN_SIMD {

inline constexpr int kNibbles = 8;

// The top nibble would be read as a sign, so it alone is shifted down.
OPKILN_ALWAYS_INLINE simd::F32 scaled_nibble(simd::U32 words, int nibble) {
  const simd::U32 bits = nibble == kNibbles - 1 ? words >> 28 : words & (15U << (4 * nibble));
  return simd::to_float(bit_cast<simd::I32>(bits));
}

// What turns scaled_nibble() into the nibble itself.
constexpr float nibble_factor(int nibble) {
  return nibble == kNibbles - 1 ? 1.0F : 1.0F / static_cast<float>(1 << (4 * nibble));
}

}  // namespace opkiln::cpu::OPKILN_SIMD
