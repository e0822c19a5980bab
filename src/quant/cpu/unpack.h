// Reads tiles with one row in each lane.
#pragma once

#include <algorithm>
#include <cstdint>

#include "opkiln/packed_layout.h"
#include "opkiln/simd.h"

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

// What line `j` of a 4-bit plane would hold of the last Width bits, whose planes start at `words`.
template <int Width>
OPKILN_ALWAYS_INLINE U32 nibble_line(const uint32_t* words, int j) {
  if constexpr (Width == 3) {
    const U32 one = simd::load(words + 2 * kTileRows);
    return nibble_line<2>(words, j) | ((j <= 2 ? one << (2 - j) : one >> 1) & 0x44444444U);
  } else {
    const U32 line = simd::load(words + j * Width / 4 * kTileRows);
    return line >> (j * Width % 4) & 0x11111111U * ((1U << Width) - 1);
  }
}

#if defined(__AVX512F__)
OPKILN_ALWAYS_INLINE U32 select_bits(uint32_t mask, U32 where_set, U32 elsewhere) {
  return bit_cast<U32>(
      _mm512_ternarylogic_epi32(bit_cast<__m512i>(elsewhere), bit_cast<__m512i>(where_set),
                                _mm512_set1_epi32(static_cast<int32_t>(mask)), 0xd8));
}

// As nibble_line, in fewer instructions, with anything in each nibble's bits above Width.
template <int Width>
OPKILN_ALWAYS_INLINE U32 unmasked_nibble_line(const uint32_t* words, int j) {
  if constexpr (Width == 3) {
    const U32 one = simd::load(words + 2 * kTileRows);
    return select_bits(0x33333333U, unmasked_nibble_line<2>(words, j),
                       j <= 2 ? one << (2 - j) : one >> 1);
  } else {
    return simd::load(words + j * Width / 4 * kTileRows) >> (j * Width % 4);
  }
}
#else
template <int Width>
OPKILN_ALWAYS_INLINE U32 unmasked_nibble_line(const uint32_t* words, int j) {
  if constexpr (Width == 3) return nibble_line<3>(words, j);
  return simd::load(words + j * Width / 4 * kTileRows) >> (j * Width % 4);
}
#endif

// `words` points into the first line of a tile. The two quads of a line share most of the work.
template <int Bits>
OPKILN_ALWAYS_INLINE U32 unpack_quad(const uint32_t* words, int quad) {
  constexpr uint32_t kLow = 0x0f0f0f0fU;
  const int j = quad % 4;
  if constexpr (Bits <= 2) {
    const U32 line = simd::load(words + j * Bits / 4 * kTileRows);
    return line >> (j * Bits % 4 + quad / 4 * 4) & 0x01010101U * ((1U << Bits) - 1);
  } else if constexpr (Bits <= 4) {
    return nibble_line<Bits>(words, j) >> (quad / 4 * 4) & kLow;
  } else {
    const U32 low = nibble_line<4>(words, j);
    const U32 high = nibble_line<Bits - 4>(words + 4 * kTileRows, j);
#if defined(__AVX512F__)
    return select_bits(kLow, quad < 4 ? low : low >> 4, quad < 4 ? high << 4 : high);
#elif defined(__AVX2__)
    // The lines trade nibbles, in six instructions for both quads.
    U32 traded = (low >> 4 ^ high) & kLow;
    simd::pin(traded);
    return quad < 4 ? low ^ traded << 4 : high ^ traded;
#else
    // Arm inserts one byte's nibble into another in one instruction.
    const uint8x16_t a = vreinterpretq_u8_u32(low);
    const uint8x16_t b = vreinterpretq_u8_u32(high);
    return vreinterpretq_u32_u8(quad < 4 ? vsliq_n_u8(a, b, 4) : vsriq_n_u8(b, a, 4));
#endif
  }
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
