// The loop over steps that the streaming and panel kernels share.
#pragma once

#include <cstdint>

#include "quant/cpu/dot/dot.h"

namespace opkiln::quant::OPKILN_SIMD {

// Adds the products of the steps in [first, end) to `sums`. `source` gives each sum's offset, and
// each step's operands, scales and offsets. Integer sums are exact, and each step ends in one float
// multiply-add.
template <class Dot, int Tokens, class Source, int Vectors = Source::kVectors>
OPKILN_ALWAYS_INLINE void accumulate(const Source& source, int64_t first, int64_t end,
                                     bool has_offsets, const Int8Step* x, float* sums) {
  // Where both kinds of sum don't fit in registers, the floats stay in memory.
  constexpr bool kInRegisters = (Dot::kSumRegisters + 1) * Tokens * Vectors + 8 <= simd::kRegisters;
  F32 totals[Tokens][Vectors];
  const auto each_sum = [&](const auto& body) __attribute__((always_inline)) {
    OPKILN_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      OPKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) body(t, v, sums + source.sum_offset(t, v));
    }
  };
  if (kInRegisters) each_sum([&](int t, int v, float* sum) { totals[t][v] = simd::load(sum); });
  for (int64_t step = first; step < end; ++step) {
    // Or the compiler would keep a second copy of the sums on the stack.
    if (!kInRegisters) cpu::hide_invariant(sums);
    StepDots dots[Tokens][Vectors];
    Dot::template multiply<Source::kStepQuads, Source::kStarts>(source.operands(step), x + step,
                                                                dots);
    const auto add_step = [&](const F32* offsets) __attribute__((always_inline)) {
      F32 scales[Vectors];
      source.scales(step, scales);
      each_sum([&](int t, int v, float* sum) {
        const Int8Step& token = x[t * kChunkSteps + step];
        F32 total = kInRegisters ? totals[t][v] : simd::load(sum);
        total = simd::fma(as_floats(dots[t][v]), scales[v] * token.scale, total);
        if (offsets != nullptr) total = simd::fma(offsets[v], simd::splat(token.sum), total);
        if (kInRegisters) {
          totals[t][v] = total;
        } else {
          simd::store(sum, total);
        }
      });
    };
    if (has_offsets) {
      F32 offsets[Vectors];
      source.offsets(step, offsets);
      add_step(offsets);
    } else {
      add_step(nullptr);
    }
  }
  if (kInRegisters) each_sum([&](int t, int v, float* sum) { simd::store(sum, totals[t][v]); });
}

}  // namespace opkiln::quant::OPKILN_SIMD
