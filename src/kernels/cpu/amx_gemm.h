// A matrix product on AMX: bfloat16 operands, summed in float. As in panel_gemm.h, the weights are
// made on demand, one panel at a time.
#pragma once

#include <algorithm>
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

OPKILN_ALWAYS_INLINE simd::U32 high_halves(simd::U32 low, simd::U32 high) {
#if defined(__AVX512F__)
  const auto order = bit_cast<__m512i>((simd::lane_numbers() & 3) * 0x0404 + 0x0302);
  return bit_cast<simd::U32>(_mm512_mask_shuffle_epi8(bit_cast<__m512i>(high), 0x3333333333333333,
                                                      bit_cast<__m512i>(low), order));
#else
  return low >> 16 | (high & 0xffff0000U);
#endif
}

// One word of two bfloat16 values for each lane, rounded to nearest with ties away from zero, which
// takes a third of the instructions of ties to even. A NaN must be a quiet one with no payload.
OPKILN_ALWAYS_INLINE simd::U32 pair_of(simd::F32 even, simd::F32 odd) {
  return high_halves(bit_cast<simd::U32>(even) + 0x8000U, bit_cast<simd::U32>(odd) + 0x8000U);
}

// May change a token's values before they become bfloat16: `count` of them, a multiple of 32 up to
// kAmxChunk.
using PrepareValues = void(float* values, int count);

// Activations as tiles, for tasks of `task_tokens` each, a multiple of kAmxBlock.
class AmxInputs {
 public:
  AmxInputs(const FloatRows& x, int64_t task_tokens) : x_(x), task_tokens_(task_tokens) {}

  Status pack(PrepareValues* prepare, Context& context);

  int steps_from(int64_t input) const {
    return static_cast<int>(std::min<int64_t>(kAmxChunkSteps, steps_ - input / kAmxDepth));
  }

  // [task's tokens][chunk][block of tokens][step], so that a task reads one stream.
  AmxStep* chunk_of(int64_t token, int64_t input) const {
    const int64_t first = token / task_tokens_ * task_tokens_;
    return inputs_ + first / kAmxBlock * steps_ +
           input / kAmxDepth * ceil_div(std::min(task_tokens_, x_.rows - first), kAmxBlock) +
           (token - first) / kAmxBlock * steps_from(input);
  }

 private:
  void pack_token(int64_t token, PrepareValues* prepare) const;

  const FloatRows& x_;
  const int64_t task_tokens_;
  const int64_t steps_ = ceil_div(x_.columns, kAmxDepth);
  AmxStep* inputs_ = nullptr;
};

// y = x w + bias, where nothing is empty. `prepare` may be null.
Status amx_gemm(const FloatRows& x, PrepareValues* prepare, const PairSource& weights,
                const std::optional<TensorView>& bias, const FloatRows& y, Context& context,
                const AmxKernel& kernel);

// The same from float panels, which it rounds.
Status amx_gemm(const FloatRows& x, const PanelSource& weights,
                const std::optional<TensorView>& bias, const FloatRows& y, Context& context,
                const AmxKernel& kernel);

}  // namespace opkiln::cpu::OPKILN_SIMD
