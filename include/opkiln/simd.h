// Vectors of the native width, for sources named *_simd.cpp. The build compiles those once for
// each instruction set, so their code belongs in `namespace OPKILN_SIMD`, and they must have no
// global that needs a constructor: it would run on every processor.
//
// F32, I32 and U32 are the compiler's vector types. They have the arithmetic, bitwise and
// comparison operators, `mask ? a : b` and `v[lane]`; a scalar operand goes to every lane.
#pragma once

#if !defined(OPKILN_SIMD)
#error "opkiln/simd.h is for sources named *_simd.cpp"
#endif

#include <cstdint>
#include <cstring>

#include "opkiln/float16.h"
#include "opkiln/macros.h"

#if defined(__AVX512F__)
#include "opkiln/simd/avx512.h"
#elif defined(__AVX2__)
#include "opkiln/simd/avx2.h"
#else
#include "opkiln/simd/neon.h"
#endif

namespace opkiln::simd {
inline namespace OPKILN_SIMD {

// Loads and stores need no alignment. Those of floats convert from and to the element's type.
template <class Vector>
OPKILN_ALWAYS_INLINE Vector load_as(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof(vector));
  return vector;
}

OPKILN_ALWAYS_INLINE F32 to_float(I32 v) { return __builtin_convertvector(v, F32); }

OPKILN_ALWAYS_INLINE F32 load(const float* source) { return load_as<F32>(source); }
OPKILN_ALWAYS_INLINE I32 load(const int32_t* source) { return load_as<I32>(source); }
OPKILN_ALWAYS_INLINE U32 load(const uint32_t* source) { return load_as<U32>(source); }
OPKILN_ALWAYS_INLINE F32 load(const BFloat16* source) {
  return bit_cast<F32>(widen(&source->bits) << 16);
}

OPKILN_ALWAYS_INLINE void store(float* target, F32 v) { std::memcpy(target, &v, sizeof(v)); }
OPKILN_ALWAYS_INLINE void store(int32_t* target, I32 v) { std::memcpy(target, &v, sizeof(v)); }
OPKILN_ALWAYS_INLINE void store(uint32_t* target, U32 v) { std::memcpy(target, &v, sizeof(v)); }
OPKILN_ALWAYS_INLINE void store(BFloat16* target, F32 v) {
  const auto word = bit_cast<U32>(v);
  const U32 rounded = (word + 0x7fffU + ((word >> 16) & 1U)) >> 16;
  narrow(&target->bits, (word & 0x7fffffffU) > 0x7f800000U ? U32{} + 0x7fc0U : rounded);
}

// For the end of a row: only `count` elements, at most kLanes, are touched. Other lanes are zero.
template <class T>
OPKILN_ALWAYS_INLINE auto load_first(const T* source, int64_t count) {
  T padded[kLanes] = {};
  std::memcpy(padded, source, count * sizeof(T));
  return load(padded);
}
template <class T, class Vector>
OPKILN_ALWAYS_INLINE void store_first(T* target, Vector v, int64_t count) {
  T padded[kLanes];
  store(padded, v);
  std::memcpy(target, padded, count * sizeof(T));
}

OPKILN_ALWAYS_INLINE F32 splat(float value) { return value - F32{}; }
OPKILN_ALWAYS_INLINE I32 splat(int32_t value) { return value - I32{}; }
OPKILN_ALWAYS_INLINE U32 splat(uint32_t value) { return value - U32{}; }

// 0, 1, 2, ...
OPKILN_ALWAYS_INLINE I32 lane_numbers() {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

// With a NaN, these give `b`.
template <class Vector>
OPKILN_ALWAYS_INLINE Vector min(Vector a, Vector b) {
  return a < b ? a : b;
}
template <class Vector>
OPKILN_ALWAYS_INLINE Vector max(Vector a, Vector b) {
  return a > b ? a : b;
}

// Where one side is a constant, GCC would compare and blend.
#if defined(__AVX512F__)
OPKILN_ALWAYS_INLINE F32 min(F32 a, F32 b) { return _mm512_maskz_min_ps(0xffff, a, b); }
OPKILN_ALWAYS_INLINE F32 max(F32 a, F32 b) { return _mm512_maskz_max_ps(0xffff, a, b); }
#elif defined(__AVX2__)
OPKILN_ALWAYS_INLINE F32 min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
OPKILN_ALWAYS_INLINE F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
#endif

OPKILN_ALWAYS_INLINE F32 abs(F32 v) { return bit_cast<F32>(bit_cast<U32>(v) & 0x7fffffffU); }

}  // namespace OPKILN_SIMD
}  // namespace opkiln::simd

// Unrolls the next loop completely, so that arrays of vectors stay in registers.
#define OPKILN_UNROLL _Pragma("GCC unroll 64")
