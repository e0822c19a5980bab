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
                                            I32 (&sums)[Tokens][Vectors]) {
    constexpr int kPairs = (Tokens + 1) / 2;
    int32x4_t blocks[kPairs][Vectors][2];
    OPKILN_UNROLL
    for (int index = 0; index < Quads; ++index) {
      OPKILN_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        const Int8Step& first = x[2 * pair * kChunkSteps];
        const Int8Step& second = x[std::min(2 * pair + 1, Tokens - 1) * kChunkSteps];
        const int8x16_t values = vreinterpretq_s8_s32(vcombine_s32(
            vld1_s32(first.quads + (index & ~1)), vld1_s32(second.quads + (index & ~1))));
        OPKILN_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          int32x4_t& block = blocks[pair][v][index % 2];
          if (index < 2)
            block = vcombine_s32(vdup_n_s32(start_of<Starts>(first)),
                                 vdup_n_s32(start_of<Starts>(second)));
          block = vmmlaq_s32(block, values, vreinterpretq_s8_u32(operand(index, v)));
        }
      }
    }
    OPKILN_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      OPKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const int64x2_t low = vreinterpretq_s64_s32(blocks[t / 2][v][0]);
        const int64x2_t high = vreinterpretq_s64_s32(blocks[t / 2][v][1]);
        sums[t][v] =
            vreinterpretq_s32_s64(t % 2 == 0 ? vzip1q_s64(low, high) : vzip2q_s64(low, high));
      }
    }
  }
};

template <int Bits>
struct I8mmDot : NeonDot<Bits> {
  using Panel = I8mmPanel;
};

}  // namespace opkiln::quant::OPKILN_SIMD
