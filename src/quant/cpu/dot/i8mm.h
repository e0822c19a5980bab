// The dot product with Arm's i8mm. dot.h describes it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "quant/cpu/dot/neon.h"

namespace opkiln::quant::OPKILN_SIMD {

// smmla multiplies two tokens by two rows, eight columns deep: twice the work of an sdot. The
// panel holds pairs of quads already zipped: rows 0 and 1 in an even operand, 2 and 3 in the next.
struct I8mmPanel : NeonDot<7> {
  static OPKILN_ALWAYS_INLINE U32 arranged(const U32* operands, int index) {
    const U32 even = operands[index & ~1];
    const U32 odd = operands[index | 1];
    return index % 2 == 0 ? vzip1q_u32(even, odd) : vzip2q_u32(even, odd);
  }

  template <int Quads, bool Starts, int Tokens, int Vectors, class Operand>
  static OPKILN_ALWAYS_INLINE void multiply(const Operand& operand, const Int8Step* x,
                                            F32 (&sums)[Tokens][Vectors]) {
    constexpr int kPairs = (Tokens + 1) / 2;
    I32 values[kPairs][Quads / 2];
    OPKILN_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const int second = std::min(2 * pair + 1, Tokens - 1);
      OPKILN_UNROLL
      for (int quad = 0; quad < Quads; quad += 4) {
        const I32 a = simd::load(x[2 * pair * kChunkSteps].quads + quad);
        const I32 b = simd::load(x[second * kChunkSteps].quads + quad);
        values[pair][quad / 2] = half_of_each(0, a, b);
        values[pair][quad / 2 + 1] = half_of_each(1, a, b);
      }
    }
    OPKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      F32 blocks[kPairs][2];
      OPKILN_UNROLL
      for (int index = 0; index < Quads; ++index) {
        const U32 codes = operand(index, v);
        OPKILN_UNROLL
        for (int pair = 0; pair < kPairs; ++pair) {
          F32& block = blocks[pair][index % 2];
          if (index < 2) block = empty_sum();
          asm volatile("smmla %0.4s, %1.16b, %2.16b"
                       : "+w"(block)
                       : "w"(values[pair][index / 2]), "w"(codes));
        }
      }
      OPKILN_UNROLL
      for (int t = 0; t < Tokens; ++t)
        sums[t][v] = half_of_each(t % 2, blocks[t / 2][0], blocks[t / 2][1]);
    }
    add_starts<Starts>(x, sums);
  }

  // The low or the high halves. For the first, Clang would make a copy and an insertion.
  template <class Vector>
  static OPKILN_ALWAYS_INLINE Vector half_of_each(int half, Vector a, Vector b) {
    Vector both;
    if (half == 0) {
      asm volatile("zip1 %0.2d, %1.2d, %2.2d" : "=w"(both) : "w"(a), "w"(b));
    } else {
      asm volatile("zip2 %0.2d, %1.2d, %2.2d" : "=w"(both) : "w"(a), "w"(b));
    }
    return both;
  }
};

template <int Bits>
struct I8mmDot : NeonDot<Bits> {
  using Panel = I8mmPanel;
};

}  // namespace opkiln::quant::OPKILN_SIMD
