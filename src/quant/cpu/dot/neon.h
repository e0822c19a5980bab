// The dot product with NEON dotprod. dot.h describes it.
#pragma once

#include <cstdint>

#include "quant/cpu/int8_steps.h"
#include "quant/cpu/unpack.h"

namespace opkiln::quant::OPKILN_SIMD {

// sdot multiplies signed bytes, so 8-bit codes have 128 taken off.
template <int Bits>
struct NeonDot {
  static constexpr int kBits = Bits;
  static constexpr int kPlanes = 1;
  static constexpr int kCodeBias = Bits == 8 ? 128 : 0;
  static constexpr int kSumRegisters = 1;
  static constexpr int kPanelTokens = 4;
  using Panel = NeonDot<7>;

  static constexpr int quad_of(int index, int /*quads*/) { return index; }

  static OPKILN_ALWAYS_INLINE U32 quad(const uint32_t* words, int /*plane*/, int index) {
    if constexpr (Bits == 3 || Bits == 4) {
      // Arm shifts single bytes, so the high nibbles need no mask.
      const uint8x16_t line = vreinterpretq_u8_u32(nibble_line<Bits>(words, index % 4));
      return vreinterpretq_u32_u8(index < 4 ? line & 15 : line >> 4);
    } else {
      return unpack_quad<Bits>(words, index) ^ (0x01010101U * kCodeBias);
    }
  }
  static OPKILN_ALWAYS_INLINE U32 arranged(const U32* operands, int index) {
    return operands[index];
  }

  template <int Quads, bool Starts, int Tokens, int Vectors, class Operand>
  static OPKILN_ALWAYS_INLINE void multiply(const Operand& operand, const Int8Step* x,
                                            I32 (&sums)[Tokens][Vectors]) {
    OPKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      OPKILN_UNROLL
      for (int t = 0; t < Tokens; ++t)
        sums[t][v] = simd::splat(start_of<Starts>(x[t * kChunkSteps]));
      add_line<Quads, 0>(operand, v, x, sums);
      add_line<Quads, 1>(operand, v, x, sums);
      add_line<Quads, 2>(operand, v, x, sums);
      add_line<Quads, 3>(operand, v, x, sums);
    }
  }

  // The two quads of a line follow each other, so that it need not wait in a register.
  template <int Quads, int Line, int Tokens, int Vectors, class Operand>
  static OPKILN_ALWAYS_INLINE void add_line(const Operand& operand, int v, const Int8Step* x,
                                            I32 (&sums)[Tokens][Vectors]) {
    OPKILN_UNROLL
    for (int first = 0; first < Quads; first += 4) {
      const int8x16_t codes = vreinterpretq_s8_u32(operand(first + Line, v));
      OPKILN_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const auto values = simd::load_as<int8x16_t>(x[t * kChunkSteps].quads + first);
        sums[t][v] = vdotq_laneq_s32(sums[t][v], codes, values, Line);
      }
    }
  }
};

}  // namespace opkiln::quant::OPKILN_SIMD
