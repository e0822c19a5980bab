#include <algorithm>

#include "kernels/cpu/amx_gemm.h"
#include "quant/cpu/block_roundings.h"
#include "quant/cpu/float_steps.h"
#include "quant/cpu/matmul.h"

namespace opkiln::quant::OPKILN_SIMD {
namespace {

using cpu::AmxStep;
using cpu::OPKILN_SIMD::without_payload;

static_assert(cpu::kAmxRows == kTileRows && cpu::kAmxDepth == kTileColumns);
static_assert(cpu::OPKILN_SIMD::kAmxChunk == kChunkSteps * kTileColumns);

// Writes a chunk's weights to the tiles of a strip's outputs from `output` on.
template <class Format, int Halves>
void decode_chunk(const TileMatrix& weights, const Chunk& chunk, int output, AmxStep* steps) {
  // Copies, which the stores can't change.
  const uint32_t* tile = chunk.tiles;
  const uintptr_t upcoming = chunk.upcoming;
  const int group_shift = weights.group_shift;
  const bool has_offsets = weights.has_offsets;
  const F32 minus_zero =
      simd::splat(Format::kGivesLevels ? 0 : static_cast<float>(-weights.zero_point));
  for (int index = 0, count = chunk.steps / Halves; index < count;
       ++index, tile += Format::kBits * kTileRows) {
    prefetch_address<2>(upcoming + (index + kChunkSteps) * kTileBytes<Format::kBits>,
                        kTileBytes<Format::kBits>);
    F32 scales[Halves][kTileVectors];
    F32 offsets[Halves][kTileVectors] = {};
    OPKILN_UNROLL
    for (int half = 0; half < Halves; ++half) {
      const int step = index * Halves + half;
      chunk.scales.read(step, step >> group_shift, scales[half]);
      if (has_offsets) chunk.offsets.read(step, step >> group_shift, offsets[half]);
      OPKILN_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        scales[half][v] = without_payload(scales[half][v]);
        offsets[half][v] =
            without_payload(simd::fma(scales[half][v], minus_zero, offsets[half][v]));
      }
    }
    OPKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      uint32_t words[Format::kBits * kTileRows];
      OPKILN_UNROLL
      for (int at = 0; at < Format::kBits * kTileRows; at += kTileRows) {
        simd::store(words + at, simd::load(tile + at + v * kLanes));
      }
      const auto weight = [&](int column) __attribute__((always_inline)) {
        const int half = column / 16 % Halves;
        return simd::fma(Format::codes_of(words, column, weights.table), scales[half][v],
                         offsets[half][v]);
      };
      OPKILN_UNROLL
      for (int pair = 0; pair < kTileColumns / 2; ++pair) {
        simd::store(cpu::OPKILN_SIMD::tile_of(steps + index, output).pairs[pair] + v * kLanes,
                    cpu::OPKILN_SIMD::pair_of(weight(2 * pair), weight(2 * pair + 1)));
      }
    }
  }
}

class DecodedPairs final : public cpu::OPKILN_SIMD::PairSource {
 public:
  explicit DecodedPairs(const TileMatrix& weights)
      : weights_(weights), decode_(visit_format(weights, [&](auto format) {
          using Format = decltype(format);
          return weights.step_shift == 0 ? &decode_chunk<Format, 1> : &decode_chunk<Format, 2>;
        })) {}

  void fill(int64_t first_output, int64_t first_input, int depth, AmxStep* steps,
            int /*worker*/) const override {
    Chunk chunk;
    const int chunk_columns = weights_.chunk_columns();
    for (int output = 0; output < cpu::kAmxStrip; output += kTileRows) {
      // Past the last row, any real tile will do.
      const int64_t row_tile =
          std::min((first_output + output) / kTileRows, weights_.row_tiles() - 1);
      for (int done = 0; done < depth; done += chunk_columns) {
        weights_.load(row_tile, (first_input + done) / chunk_columns, chunk);
        decode_(weights_, chunk, output, steps + done / kTileColumns);
      }
    }
  }

 private:
  const TileMatrix& weights_;
  void (*decode_)(const TileMatrix&, const Chunk&, int, AmxStep*);
};

// Replaces each value by what is left of it after rounding to int8.
void round_blocks(float* values, int count) {
  BlockRoundings roundings;
  roundings.measure(values, count);
  for (int block = 0; block < count / kTileColumns; ++block) {
    OPKILN_UNROLL
    for (int v = 0; v < kBlockVectors; ++v, values += kLanes) {
      const I32 rounded = roundings.round(block, simd::load(values));
      simd::store(values, simd::to_float(rounded) * roundings.scales[block]);
    }
  }
}

}  // namespace

Status matmul_amx(const TensorView& x, const TileMatrix& weights, bool rounds_to_int8,
                  const std::optional<TensorView>& bias, const TensorView& y, Context& context,
                  const cpu::AmxKernel& kernel) {
  return amx_gemm(FloatRows(x, weights.permutation), rounds_to_int8 ? round_blocks : nullptr,
                  DecodedPairs(weights), bias, FloatRows(y), context, kernel);
}

}  // namespace opkiln::quant::OPKILN_SIMD
