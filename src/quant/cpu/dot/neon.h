// The dot product with NEON dotprod. dot.h describes it.
#pragma once

#include <cstdint>

#include "quant/cpu/int8_steps.h"
#include "quant/cpu/unpack.h"

namespace opkiln::quant::OPKILN_SIMD {

// The instructions are assembly, and stay in their order. With intrinsics, Clang does every load of
// a step first and spills them, and GCC copies sums from register to register.
template <int Lane>
OPKILN_ALWAYS_INLINE void add_dots(F32& sum, U32 codes, I32 quads) {
  asm volatile("sdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sum) : "w"(codes), "w"(quads), "i"(Lane));
}

// A conversion to float takes Arm two turns of a pipe, and a copy of the start a third. So the
// integers are added to the bits of 1.5 * 2^23, where a float's last bit is worth 1. A step's start
// takes that off again, exactly.
OPKILN_ALWAYS_INLINE F32 empty_sum() {
  static constexpr F32 kSum = {-kNoStart, -kNoStart, -kNoStart, -kNoStart};
  // Loaded each time, since the pipes for loads have room.
  return *static_cast<const volatile F32*>(&kSum);
}

template <bool Starts, int Tokens, int Vectors>
OPKILN_ALWAYS_INLINE void add_starts(const Int8Step* x, F32 (&sums)[Tokens][Vectors]) {
  OPKILN_UNROLL
  for (int t = 0; t < Tokens; ++t) {
    const float start = start_of<Starts>(x[t * kChunkSteps]);
    OPKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      // A multiply-add takes its factor from a lane, and an add would need it spread first.
      asm("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sums[t][v]) : "w"(simd::splat(1.0F)), "w"(start));
    }
  }
}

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

  static OPKILN_ALWAYS_INLINE U32 quad(const uint32_t* words, int /*plane*/, int index,
                                       const LevelTable& /*table*/) {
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
                                            F32 (&sums)[Tokens][Vectors]) {
    I32 values[Tokens][Quads / 4];
    OPKILN_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      OPKILN_UNROLL
      for (int first = 0; first < Quads; first += 4)
        values[t][first / 4] = simd::load(x[t * kChunkSteps].quads + first);
    }
    add_line<0>(operand, values, sums);
    add_line<1>(operand, values, sums);
    add_line<2>(operand, values, sums);
    add_line<3>(operand, values, sums);
    add_starts<Starts>(x, sums);
  }

  // The two quads of a line follow each other, so that it need not wait in a register.
  template <int Line, int Tokens, int Halves, int Vectors, class Operand>
  static OPKILN_ALWAYS_INLINE void add_line(const Operand& operand,
                                            const I32 (&values)[Tokens][Halves],
                                            F32 (&sums)[Tokens][Vectors]) {
    OPKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      U32 codes[Halves];
      OPKILN_UNROLL
      for (int half = 0; half < Halves; ++half) codes[half] = operand(4 * half + Line, v);
      OPKILN_UNROLL
      for (int half = 0; half < Halves; ++half) {
        OPKILN_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          if (Line == 0 && half == 0) sums[t][v] = empty_sum();
          add_dots<Line>(sums[t][v], codes[half], values[t][half]);
        }
      }
    }
  }
};

}  // namespace opkiln::quant::OPKILN_SIMD
