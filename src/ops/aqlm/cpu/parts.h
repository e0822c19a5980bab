// The vector in which entries are read. Most have eight values, which fill only half of an AVX-512
// vector.
#pragma once

#include "opkiln/simd.h"

namespace opkiln::ops::OPKILN_SIMD {

#if defined(__AVX512F__)
using Part = float __attribute__((vector_size(32)));

inline Part load_part(const float* source) { return simd::load_as<Part>(source); }
inline Part load_part(const Float16* source) {
  return _mm256_cvtph_ps(simd::load_as<__m128i>(source));
}
inline Part load_part(const BFloat16* source) {
  const __m256i words = _mm256_cvtepu16_epi32(simd::load_as<__m128i>(source));
  return bit_cast<Part>(_mm256_slli_epi32(words, 16));
}
#else
using Part = simd::F32;

template <class T>
Part load_part(const T* source) {
  return simd::load(source);
}
#endif

inline constexpr int kPartLanes = sizeof(Part) / sizeof(float);

inline float sum_of(Part part) {
#if defined(__AVX512F__)
  return simd::reduce_sum(_mm512_zextps256_ps512(part));
#else
  return simd::reduce_sum(part);
#endif
}

}  // namespace opkiln::ops::OPKILN_SIMD
