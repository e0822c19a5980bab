#include "quant/cpu/float_steps.h"

namespace opkiln::quant::OPKILN_SIMD {

void prepare_token(const FloatRows& x, int64_t token, const TileMatrix& weights,
                   const StepGrid<FloatStep>& grid) {
  const int width = kTileColumns >> weights.step_shift;
  float factors[kTileColumns];
  const float unit = streams_bytes(weights) ? weights.table.unit : 1;
  float minus_zero = 0;
  visit_streamed_format(weights, [&](auto format) {
    for (int k = 0; k < kTileColumns; ++k) {
      factors[format.column_at(k)] =
          format.kInPlace ? cpu::OPKILN_SIMD::nibble_factor(k % 8) : unit;
    }
    if (!format.kGivesLevels) minus_zero = -unit * static_cast<float>(weights.zero_point);
  });
  for (int64_t chunk = 0; chunk < grid.chunks; ++chunk) {
    for (int index = 0; index < weights.chunk_steps(chunk); ++index) {
      FloatStep& step = grid.at(chunk, token)[index] = {};
      const int64_t column = (chunk * kChunkSteps + index) * width;
      x.load(token, column, width, step.values + column % kTileColumns);
      F32 sum = {};
      for (int k = 0; k < kTileColumns; k += kLanes) {
        const F32 values = simd::load(step.values + k);
        sum += values;
        simd::store(step.values + k, values * simd::load(factors + k));
      }
      step.sum = simd::reduce_sum(sum);
      step.start = minus_zero * step.sum;
    }
  }
}

}  // namespace opkiln::quant::OPKILN_SIMD
