// A matrix product on AMX: bfloat16 operands, summed in float. As in panel_gemm.h, the weights are
// made on demand, one panel at a time.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>

#include "kernels/cpu/amx_kernel.h"
#include "kernels/cpu/float_rows.h"
#include "kernels/cpu/panel_gemm.h"
#include "opkiln/context.h"
#include "opkiln/simd.h"

namespace opkiln::cpu::OPKILN_SIMD {

inline constexpr int kAmxChunkSteps = 16;
inline constexpr int kAmxChunk = kAmxChunkSteps * kAmxDepth;

// Where a strip keeps an output's weights. `step` points into its first block.
OPKILN_ALWAYS_INLINE AmxTile& tile_of(AmxStep* step, int output) {
  return step[output / kAmxBlock * kAmxChunkSteps].tiles[output / kAmxRows % 2];
}

class PairSource {
 public:
  // Fills a strip's steps for `depth` inputs, at most kAmxChunk. Weights past the last input must
  // be finite. Called from several workers at once.
  virtual void fill(int64_t first_output, int64_t first_input, int depth, AmxStep* steps,
                    int worker) const = 0;

 protected:
  ~PairSource() = default;
};

OPKILN_ALWAYS_INLINE simd::F32 without_payload(simd::F32 values) {
  return values == values ? values : simd::splat(NAN);  // NOLINT(misc-redundant-expression)
}

// One word of two bfloat16 values for each lane, rounded to nearest with ties away from zero, which
// takes a third of the instructions of ties to even. A NaN must be a quiet one with no payload.
OPKILN_ALWAYS_INLINE simd::U32 pair_of(simd::F32 even, simd::F32 odd) {
  const simd::U32 low = bit_cast<simd::U32>(even) + 0x8000U;
  const simd::U32 high = bit_cast<simd::U32>(odd) + 0x8000U;
#if defined(__AVX512F__)
  const auto order = bit_cast<__m512i>((simd::lane_numbers() & 3) * 0x0404 + 0x0302);
  return bit_cast<simd::U32>(_mm512_mask_shuffle_epi8(bit_cast<__m512i>(high), 0x3333333333333333,
                                                      bit_cast<__m512i>(low), order));
#else
  return low >> 16 | (high & 0xffff0000U);
#endif
}

// May change a token's values before they become bfloat16: `count` of them, a multiple of 32 up to
// kAmxChunk.
using PrepareValues = void(float* values, int count);

// y = x w + bias, where nothing is empty. `prepare` may be null.
Status amx_gemm(const FloatRows& x, PrepareValues* prepare, const PairSource& weights,
                const std::optional<TensorView>& bias, const FloatRows& y, Context& context,
                const AmxKernel& kernel);

// The same from float panels, which it rounds.
Status amx_gemm(const FloatRows& x, const PanelSource& weights,
                const std::optional<TensorView>& bias, const FloatRows& y, Context& context,
                const AmxKernel& kernel);

}  // namespace opkiln::cpu::OPKILN_SIMD
