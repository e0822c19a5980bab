#include "quant/cpu/int8_steps.h"

#include <algorithm>
#include <cstring>
#include <functional>

#include "quant/cpu/block_roundings.h"

namespace opkiln::quant::OPKILN_SIMD {
namespace {

using cpu::OPKILN_SIMD::prefetch_for_write;
using cpu::OPKILN_SIMD::reduce_each;

constexpr int kHalfVectors = kBlockVectors / 2;
constexpr int kChunkValues = kChunkSteps * kTileColumns;

OPKILN_ALWAYS_INLINE float greatest(I32 bits) { return bit_cast<float>(simd::reduce_max(bits)); }

// Quad q holds columns 2q, 2q + 16, 2q + 1 and 2q + 17, which is the two halves interleaved.
// Returns lanes that add up to the step's values.
OPKILN_ALWAYS_INLINE I32 write_quads(const I32* low, const I32* high, Int8Step& step) {
  I32 sums = {};
  OPKILN_UNROLL
  for (int v = 0; v < kHalfVectors; ++v) {
    uint16_t pairs[kLanes];
    simd::narrow(pairs, bit_cast<U32>((low[v] & 0xff) | ((high[v] & 0xff) << 8)));
    std::memcpy(step.quads + v * kLanes / 2, pairs, sizeof(pairs));
    sums += low[v] + high[v];
  }
  return sums;
}

// Completes steps that have their quads and scales.
void write_sums(const I32* lanes, int count, int zero_point, float unit, Int8Step* steps) {
  for (int first = 0; first < count; first += kLanes) {
    int32_t sums[kLanes];
    simd::store(sums, reduce_each(lanes + first, std::plus<>()));
    for (int index = first; index < std::min(count, first + kLanes); ++index) {
      steps[index].start = kNoStart + static_cast<Start>(-zero_point * sums[index - first]);
      steps[index].sum = steps[index].scale * static_cast<float>(sums[index - first]);
      steps[index].scale *= unit;
    }
  }
}

void join_quads(Int8Step& low, Int8Step& high) {
  for (int quad = 0; quad < kQuads / 2; ++quad) {
    low.quads[quad] |= static_cast<int32_t>(static_cast<uint32_t>(low.quads[quad + 4]) << 8);
    high.quads[quad] =
        static_cast<int32_t>(static_cast<uint32_t>(high.quads[quad]) >> 8) | high.quads[quad + 4];
  }
}

// Calls load(first_column, count, values) for each chunk, then round(values, column, rounded) for
// each of its tiles, which returns that tile's scale.
template <class Load, class Round>
void write_slot(const StepWriter& writer, int64_t slot, const Load& load, const Round& round) {
  const TileMatrix& weights = writer.weights;
  alignas(64) float values[kChunkValues];
  const I32 zeros[kHalfVectors] = {};
  Partials sums;
  for (int64_t chunk = 0; chunk < writer.grid.chunks; ++chunk) {
    const int count = (weights.chunk_steps(chunk) >> weights.step_shift) * kTileColumns;
    const int64_t first = chunk * weights.chunk_columns();
    Int8Step* const steps = writer.grid.at(chunk, slot);
    // Other cores read these lines in the last product.
    for (int step = 0; step < weights.chunk_steps(chunk); ++step)
      prefetch_for_write(&steps[step].sum);
    load(first, count, values);
    int done = 0;
    for (int k = 0; k < count; k += kTileColumns) {
      I32 rounded[kBlockVectors];
      const float scale = round(values + k, first + k, rounded);
      const auto write = [&](const I32* low, const I32* high) {
        steps[done].scale = scale;
        sums.lanes[done] = write_quads(low, high, steps[done]);
        ++done;
      };
      if (weights.step_shift == 0) {
        write(rounded, rounded + kHalfVectors);
      } else {
        write(rounded, zeros);
        write(zeros, rounded + kHalfVectors);
        if (writer.joins_quads) join_quads(steps[done - 2], steps[done - 1]);
      }
    }
    write_sums(sums.lanes, done, writer.zero_point, weights.table.unit, steps);
  }
}

// NaN becomes -128; the scale is what carries it to the output.
OPKILN_ALWAYS_INLINE I32 round_within(F32 values, float low, float high) {
  return simd::round_to_int(simd::min(simd::max(values, simd::splat(low)), simd::splat(high)));
}

// Padding must stay zero, since the codes that it meets are arbitrary.
OPKILN_ALWAYS_INLINE I32 unless_padding(I32 values, int64_t column, int64_t columns) {
  return values & (simd::lane_numbers() < static_cast<int32_t>(columns - column));
}

}  // namespace

void StepWriter::round_blocks(int64_t token, int64_t slot) const {
  BlockRoundings roundings;
  const auto load = [&](int64_t first, int count, float* values) {
    x.load(token, first, count, values);
    roundings.measure(values, count);
  };
  write_slot(*this, slot, load, [&](const float* values, int64_t column, I32* rounded) {
    const int64_t block = (column & (weights.chunk_columns() - 1)) / kTileColumns;
    OPKILN_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) {
      rounded[v] = roundings.round(block, simd::load(values + v * kLanes));
    }
    return roundings.scales[block];
  });
}

Rounding StepWriter::round_token(int64_t token, int64_t slot) const {
  I32 below = {};
  I32 above = {};
  alignas(64) float piece[kChunkValues];
  for (int64_t first = 0; first < x.columns; first += kChunkValues) {
    x.load(token, first, kChunkValues, piece);
    for (int k = 0; k < kChunkValues; k += kLanes) {
      const F32 values = simd::load(piece + k);
      const I32 negative = values < 0;
      below = simd::max(below, magnitude_bits(values) & negative);
      above = simd::max(above, magnitude_bits(values) & ~negative);
    }
  }
  const Rounding rounding = token_rounding(-greatest(below), greatest(above));
  write_slot(
      *this, slot,
      [&](int64_t first, int count, float* values) { x.load(token, first, count, values); },
      [&](const float* values, int64_t column, I32* rounded) {
        OPKILN_UNROLL
        for (int v = 0; v < kBlockVectors; ++v) {
          const I32 steps = round_within(simd::load(values + v * kLanes) * rounding.inverse,
                                         -128 - rounding.zero, 127 - rounding.zero);
          rounded[v] = unless_padding(steps + static_cast<int32_t>(rounding.zero),
                                      column + v * kLanes, x.columns);
        }
        return 1.0F;
      });
  return rounding;
}

void StepWriter::write_ones(int64_t slot) const {
  write_slot(
      *this, slot, [](int64_t /*first*/, int /*count*/, float* /*values*/) {},
      [&](const float* /*values*/, int64_t column, I32* rounded) {
        for (int v = 0; v < kBlockVectors; ++v) {
          rounded[v] = unless_padding(simd::splat(1), column + v * kLanes, x.columns);
        }
        return 1.0F;
      });
}

}  // namespace opkiln::quant::OPKILN_SIMD
