// The dot product of an x86 without VNNI. dot.h describes it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "quant/cpu/int8_steps.h"
#include "quant/cpu/unpack.h"

namespace opkiln::quant::OPKILN_SIMD {

using I16 = int16_t __attribute__((vector_size(sizeof(I32))));

// The sums of two neighbouring products: of bytes, and of int16.
#if defined(__AVX512F__)
OPKILN_ALWAYS_INLINE I16 multiply_pairs(U32 codes, I32 quads) {
  return bit_cast<I16>(_mm512_maddubs_epi16(bit_cast<__m512i>(codes), bit_cast<__m512i>(quads)));
}
OPKILN_ALWAYS_INLINE I32 multiply_pairs(I16 a, I32 b) {
  return bit_cast<I32>(_mm512_madd_epi16(bit_cast<__m512i>(a), bit_cast<__m512i>(b)));
}
#else
OPKILN_ALWAYS_INLINE I16 multiply_pairs(U32 codes, I32 quads) {
  return bit_cast<I16>(_mm256_maddubs_epi16(bit_cast<__m256i>(codes), bit_cast<__m256i>(quads)));
}
OPKILN_ALWAYS_INLINE I32 multiply_pairs(I16 a, I32 b) {
  return bit_cast<I32>(_mm256_madd_epi16(bit_cast<__m256i>(a), bit_cast<__m256i>(b)));
}
#endif

// vpmaddubsw adds two products in int16, and those results are summed in int16 for as long as they
// can't overflow: 8 of them at 4 bits (8 * 2 * 15 * 128 < 2^15), 4 at 5, 2 at 6 and 1 at 7.
// At 8 bits even one could saturate, so the two planes are multiplied apart.
template <int Bits>
struct MaddubsDot {
  static constexpr int kBits = Bits;
  static constexpr int kPlanes = Bits == 8 ? 2 : 1;
  static constexpr int kCodeBias = 0;
  static constexpr int kRun = Bits == 8 ? 8 : 128 >> std::max(Bits, 4);
  static constexpr int kSumRegisters = Bits <= 4 || kLanes == 8 ? 1 : 2;
  // Where a step has several runs, its int32 sums need registers too.
  static constexpr int kPanelTokens = kLanes == 8 && (Bits == 5 || Bits == 6) ? 3 : 4;
  using Panel = MaddubsDot<std::max(Bits, 4)>;

  // The two quads of a line follow each other, so that it need not wait in a register.
  static constexpr int quad_of(int index, int quads) {
    return quads < kQuads ? index : index / 2 + index % 2 * 4;
  }

  static OPKILN_ALWAYS_INLINE U32 quad(const uint32_t* words, int plane, int index,
                                       const LevelTable& /*table*/) {
    return unpack_quad<Bits / kPlanes>(words + plane * 4 * kTileRows, index);
  }
  static OPKILN_ALWAYS_INLINE U32 arranged(const U32* operands, int index) {
    return operands[index];
  }

  template <int Quads, bool Starts, int Tokens, int Vectors, class Operand>
  static OPKILN_ALWAYS_INLINE void multiply(const Operand& operand, const Int8Step* x,
                                            I32 (&sums)[Tokens][Vectors]) {
    constexpr int kLength = std::min(kRun, Quads);
    I16 runs[Tokens][Vectors] = {};
    OPKILN_UNROLL
    for (int index = 0; index < kPlanes * Quads; ++index) {
      // Or the compiler keeps the first plane's broadcasts for the second, on the stack.
      if (Tokens > 1 && index == Quads) hide_value(x);
      U32 codes[Vectors];
      OPKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) codes[v] = operand(index, v);
      OPKILN_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const Int8Step& step = x[t * kChunkSteps];
        const I32 values = simd::splat(step.quads[quad_of(index % Quads, Quads)]);
        OPKILN_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const I16 products = multiply_pairs(codes[v], values);
          I16& run = runs[t][v];
          run = index % kLength == 0 ? products : run + products;
          simd::pin(run);
          if ((index + 1) % kLength != 0) continue;
          const I32 plane_weight = simd::splat(index < Quads ? 0x10001 : 0x100010);
          sums[t][v] = (index < kLength ? simd::splat(start_of<Starts>(step)) : sums[t][v]) +
                       multiply_pairs(run, plane_weight);
          simd::pin(sums[t][v]);
        }
      }
    }
  }
};

}  // namespace opkiln::quant::OPKILN_SIMD
