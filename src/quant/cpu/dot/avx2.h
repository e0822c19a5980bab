// Dot with AVX2. dot.h describes it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "quant/cpu/int8_steps.h"
#include "quant/cpu/unpack.h"

namespace opkiln::quant::OPKILN_SIMD {

inline constexpr int kPanelVectors = 2;

// vpmaddubsw adds two products in int16, and those results are summed in int16 for as long as they
// can't overflow: 8 of them at 4 bits (8 * 2 * 15 * 128 < 2^15), 4 at 5, 2 at 6 and 1 at 7.
// At 8 bits even one could saturate, so the two planes are multiplied apart.
template <int Bits>
struct Dot {
  static constexpr int kClass = std::max(Bits, 4);
  static constexpr int kPlanes = Bits == 8 ? 2 : 1;
  static constexpr int kCodeBias = 0;
  static constexpr int kRun = Bits == 8 ? 8 : 128 >> kClass;
  // Where a step has several runs, its int32 sums need registers too.
  static constexpr int kPanelTokens = kClass == 5 || kClass == 6 ? 3 : 4;

  using I16 = int16_t __attribute__((vector_size(32)));

  // The two quads of a line follow each other, so that it need not wait in a register.
  static constexpr int quad_of(int index, int quads) {
    return quads < kQuads ? index : index / 2 + index % 2 * 4;
  }

  static OPKILN_ALWAYS_INLINE U32 quad(const uint32_t* words, int plane, int index) {
    return unpack_quad<Bits / kPlanes>(words + plane * 4 * kTileRows, index);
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
        const __m256i values = _mm256_set1_epi32(step.quads[quad_of(index % Quads, Quads)]);
        OPKILN_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const auto products =
              bit_cast<I16>(_mm256_maddubs_epi16(bit_cast<__m256i>(codes[v]), values));
          I16& run = runs[t][v];
          run = index % kLength == 0 ? products : run + products;
          simd::pin(run);
          if ((index + 1) % kLength != 0) continue;
          const __m256i plane_weight = _mm256_set1_epi16(index < Quads ? 1 : 16);
          sums[t][v] = (index < kLength ? simd::splat(start_of<Starts>(step)) : sums[t][v]) +
                       bit_cast<I32>(_mm256_madd_epi16(bit_cast<__m256i>(run), plane_weight));
          simd::pin(sums[t][v]);
        }
      }
    }
  }
};

}  // namespace opkiln::quant::OPKILN_SIMD
