// A weight's table of 16 levels, in the forms that the kernels look codes up in.
#pragma once

#include <cstdint>

#include "quant/cpu/unpack.h"

namespace opkiln::quant::OPKILN_SIMD {

// Each U32 holds 16 bytes, repeated as shuffle_bytes needs them.
struct LevelTable {
  const float* levels = nullptr;  // Null if the weight has no table, and the rest is then unset.
  // A level is about unit * (byte - the matrix's zero_point).
  float unit = 1;
  bool is_exact = false;
  bool is_narrow = false;  // The bytes are below 32. If not, the zero point is 128.
  U32 bytes;
  U32 signed_bytes;  // Less 128.
  U32 nibbles[2];    // Of the bytes, low and high.
  U32 float_bytes[4];

  // Returns the zero point.
  int fill(const float* stored);

  // The exact level of one of a quad's codes. The compiler shares the work among the four.
  OPKILN_ALWAYS_INLINE F32 level(const uint32_t* words, int quad, int byte) const;
};

#if defined(__AVX512F__)

OPKILN_ALWAYS_INLINE F32 LevelTable::level(const uint32_t* words, int quad, int byte) const {
  const U32 codes = simd::load(words + quad % 4 * kTileRows) >> (8 * byte + quad / 4 * 4);
  return _mm512_permutexvar_ps(bit_cast<__m512i>(codes), simd::load(levels));
}

#else

// Interleaves the low or the high half of each 16 bytes, in elements of Bytes.
template <int Bytes>
OPKILN_ALWAYS_INLINE U32 zip(int half, U32 first, U32 second) {
#if defined(__AVX2__)
  const auto a = bit_cast<__m256i>(first);
  const auto b = bit_cast<__m256i>(second);
  if (Bytes == 1) {
    return bit_cast<U32>(half == 0 ? _mm256_unpacklo_epi8(a, b) : _mm256_unpackhi_epi8(a, b));
  }
  return bit_cast<U32>(half == 0 ? _mm256_unpacklo_epi16(a, b) : _mm256_unpackhi_epi16(a, b));
#else
  if (Bytes == 1) {
    const auto a = bit_cast<uint8x16_t>(first);
    const auto b = bit_cast<uint8x16_t>(second);
    return bit_cast<U32>(half == 0 ? vzip1q_u8(a, b) : vzip2q_u8(a, b));
  }
  const auto a = bit_cast<uint16x8_t>(first);
  const auto b = bit_cast<uint16x8_t>(second);
  return bit_cast<U32>(half == 0 ? vzip1q_u16(a, b) : vzip2q_u16(a, b));
#endif
}

// No instruction looks up 16 floats, so their four bytes are looked up apart and zipped together.
// That transposes each four rows' bytes, so the line is transposed first.
OPKILN_ALWAYS_INLINE F32 LevelTable::level(const uint32_t* words, int quad, int byte) const {
  const U32 transposition = bit_cast<U32>(simd::lane_numbers() & 3) * 0x01010101U + 0x0c080400U;
  const U32 line = simd::shuffle_bytes(simd::load(words + quad % 4 * kTileRows), transposition);
  const U32 codes = line >> (quad / 4 * 4) & 0x0f0f0f0fU;
  const auto half = [&](int first) __attribute__((always_inline)) {
    return zip<1>(byte / 2, simd::shuffle_bytes(float_bytes[first], codes),
                  simd::shuffle_bytes(float_bytes[first + 1], codes));
  };
  return bit_cast<F32>(zip<2>(byte % 2, half(0), half(2)));
}

#endif

}  // namespace opkiln::quant::OPKILN_SIMD
