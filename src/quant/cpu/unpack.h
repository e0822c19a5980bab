// Reads tiles with one row in each lane.
#pragma once

#include <algorithm>
#include <cstdint>

#include "opkiln/simd.h"
#include "quant/layout.h"

namespace opkiln::quant::OPKILN_SIMD {

using simd::F32;
using simd::I32;
using simd::kLanes;
using simd::U32;

// The vectors that cover a tile's rows.
inline constexpr int kTileVectors = kTileRows / kLanes;

template <int Bits>
inline constexpr int kTileBytes = Bits* kTileRows * 4;

// A quad is four codes of each row, one in each byte. Quad q is the low (q < 4) or high nibbles of
// line q % 4, so a 4-bit plane needs no shuffle.
inline constexpr int kQuads = 8;

// What a 4-bit plane would hold in line `j`, from a plane of two bits and the one after it.
template <int Bits>
OPKILN_ALWAYS_INLINE U32 merge_three_bits(const uint32_t* words, int j) {
  const U32 two = simd::load(words + (Bits - 3 + j / 2) * kTileRows) >> (j % 2 * 2);
  const U32 one = simd::load(words + (Bits - 1) * kTileRows);
  return (two & 0x33333333U) | ((j <= 2 ? one << (2 - j) : one >> 1) & 0x44444444U);
}

// `words` points into the first line of a tile. Each plane costs a shift and a masked merge, but
// the two quads of a line share the merging of narrow planes.
template <int Bits>
OPKILN_ALWAYS_INLINE U32 unpack_quad(const uint32_t* words, int quad) {
  U32 codes = {};
  OPKILN_UNROLL
  for (int low = 0; low < Bits; low += 4) {
    const BitPosition at = locate(Bits, low, column_of(quad % 4, quad / 4));
    const int width = std::min(Bits - low, 4);
    const int bit = width == 3 ? quad / 4 * 4 : at.bit;
    const U32 line = width == 3 ? merge_three_bits<Bits>(words, quad % 4)
                                : simd::load(words + at.line * kTileRows);
    const U32 moved = bit >= low ? line >> (bit - low) : line << (low - bit);
    codes |= moved & (0x01010101U * (((1U << width) - 1) << low));
  }
  return codes;
}

// One byte of each lane, in one instruction.
OPKILN_ALWAYS_INLINE I32 byte_of(U32 quad, int byte) {
  if (byte == 0) return bit_cast<I32>(quad & 0xffU);
  if (byte == 3) return bit_cast<I32>(quad >> 24);
  const auto first_bytes = bit_cast<U32>((simd::lane_numbers() & 3) * 4);
  return bit_cast<I32>(simd::shuffle_bytes(quad, first_bytes + (0x80808000U + byte)));
}

// One of a quad's codes. The compiler shares the unpacking among the four.
template <int Bits>
OPKILN_ALWAYS_INLINE F32 unpack_float(const uint32_t* words, int quad, int byte) {
#if defined(__AVX512F__)
  // A table lookup ignores all but the low four bits, so it masks and converts in one step.
  if constexpr (plane_width(Bits, 0) == Bits) {
    const BitPosition at = locate(Bits, 0, column_of(quad % 4, 2 * byte + quad / 4));
    const U32 codes = simd::load(words + at.line * kTileRows) >> at.bit;
    const F32 table = simd::to_float(simd::lane_numbers() & ((1 << Bits) - 1));
    return _mm512_permutexvar_ps(bit_cast<__m512i>(codes), table);
  }
#endif
  return simd::to_float(byte_of(unpack_quad<Bits>(words, quad), byte));
}

}  // namespace opkiln::quant::OPKILN_SIMD
