// The dot product with AVX-512 VNNI or AVX-VNNI. dot.h describes it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "quant/cpu/int8_steps.h"
#include "quant/cpu/unpack.h"

namespace opkiln::quant::OPKILN_SIMD {

// Assembly needs no compiler flag, so the rest of the level runs on processors without VNNI.
// With the intrinsic, GCC 12 also copies the sum to another register and back around each use.
#if defined(__AVX512F__)
OPKILN_ALWAYS_INLINE I32 add_dots(I32 sum, U32 codes, I32 quads) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(quads));
  return sum;
}
OPKILN_ALWAYS_INLINE I32 add_dots(I32 sum, U32 codes, const int32_t& quad) {
  asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(codes), "m"(quad));
  return sum;
}
#else
OPKILN_ALWAYS_INLINE I32 add_dots(I32 sum, U32 codes, I32 quads) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(quads));
  return sum;
}
OPKILN_ALWAYS_INLINE I32 add_dots(I32 sum, U32 codes, const int32_t& quad) {
  return add_dots(sum, codes, simd::splat(quad));
}
#endif

template <int Bits>
struct VnniDot {
  static constexpr int kBits = Bits;
  static constexpr int kPlanes = 1;
  static constexpr int kCodeBias = 0;
  static constexpr int kSumRegisters = 1;
  // An instruction takes five cycles and two start in each, so it needs ten sums.
  static constexpr int kPanelTokens = kLanes == 16 ? 4 : 5;
  using Panel = VnniDot<8>;

  static constexpr int quad_of(int index, int /*quads*/) { return index; }

  static OPKILN_ALWAYS_INLINE U32 quad(const uint32_t* words, int /*plane*/, int index,
                                       const LevelTable& /*table*/) {
    return unpack_quad<Bits>(words, index);
  }
  static OPKILN_ALWAYS_INLINE U32 arranged(const U32* operands, int index) {
    return operands[index];
  }

  template <int Quads, bool Starts, int Tokens, int Vectors, class Operand>
  static OPKILN_ALWAYS_INLINE void multiply(const Operand& operand, const Int8Step* x,
                                            I32 (&sums)[Tokens][Vectors]) {
    // A lone sum would wait on itself eight times over, so it is made in two halves.
    constexpr bool kHalves = Tokens * Vectors == 1;
    I32 first_half = {};
    OPKILN_UNROLL
    for (int quad = 0; quad < Quads; ++quad) {
      if (kHalves && quad == Quads / 2) std::swap(first_half, sums[0][0]);
      U32 codes[Vectors];
      OPKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) codes[v] = operand(quad, v);
      OPKILN_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const Int8Step& step = x[t * kChunkSteps];
        const I32 values = simd::splat(step.quads[quad]);
        OPKILN_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          if (quad == 0) sums[t][v] = simd::splat(start_of<Starts>(step));
          if constexpr (Vectors == 1) {
            sums[t][v] = add_dots(sums[t][v], codes[v], step.quads[quad]);
          } else {
            sums[t][v] = add_dots(sums[t][v], codes[v], values);
          }
        }
      }
    }
    if (kHalves) sums[0][0] += first_half;
  }
};

}  // namespace opkiln::quant::OPKILN_SIMD
