#include <algorithm>

#include "kernels/cpu/amx_gemm.h"
#include "quant/cpu/block_roundings.h"
#include "quant/cpu/float_steps.h"
#include "quant/cpu/matmul.h"

namespace opkiln::quant::OPKILN_SIMD {
namespace {

using cpu::AmxStep;
using cpu::AmxTile;
using cpu::kAmxBlock;
using cpu::kAmxStrip;

static_assert(cpu::kAmxRows == kTileRows && cpu::kAmxDepth == kTileColumns);
static_assert(cpu::OPKILN_SIMD::kAmxChunk == kChunkSteps * kTileColumns);

// Cutting a float to bfloat16 takes this share off its size, on average. Adding it to the scales
// beforehand is nearly as exact as rounding each weight, which takes a fifth of the instructions.
// It is less than a unit in the last place, so a weight that fits is kept.
constexpr float kBeforeCutting = 1 + 0.72F / 256;

// Writes a chunk's tiles `first` to `end` to one tile of each of consecutive steps.
template <class Format, int Halves>
void decode_chunk(const TileMatrix& weights, const Chunk& chunk, int first, int end,
                  AmxTile* target) {
  // Copies, which the stores can't change.
  const uint32_t* tile = chunk.tiles + first * Format::kBits * kTileRows;
  const uintptr_t upcoming = chunk.upcoming;
  const int group_shift = weights.group_shift;
  const bool has_offsets = weights.has_offsets;
  const F32 minus_zero =
      simd::splat(Format::kGivesLevels ? 0 : static_cast<float>(-weights.zero_point));
  for (int index = first; index < end; ++index, tile += Format::kBits * kTileRows, target += 2) {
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
        scales[half][v] *= kBeforeCutting;
        offsets[half][v] =
            simd::fma(scales[half][v], minus_zero, offsets[half][v] * kBeforeCutting);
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
        simd::store(target->pairs[pair] + v * kLanes,
                    cpu::OPKILN_SIMD::high_halves(bit_cast<U32>(weight(2 * pair)),
                                                  bit_cast<U32>(weight(2 * pair + 1))));
      }
    }
  }
}

using Decode = void(const TileMatrix&, const Chunk&, int, int, AmxTile*);

Decode* decoder_of(const TileMatrix& weights) {
  return visit_format(weights, [&](auto format) {
    using Format = decltype(format);
    return weights.step_shift == 0 ? &decode_chunk<Format, 1> : &decode_chunk<Format, 2>;
  });
}

// Past the last row, any real tile will do.
int64_t row_tile_of(const TileMatrix& weights, int64_t output) {
  return std::min(output / kTileRows, weights.row_tiles() - 1);
}

class DecodedPairs final : public cpu::OPKILN_SIMD::PairSource {
 public:
  explicit DecodedPairs(const TileMatrix& weights)
      : weights_(weights), decode_(decoder_of(weights)) {}

  void fill(int64_t first_output, int64_t first_input, int depth, AmxStep* steps,
            int /*worker*/) const override {
    Chunk chunk;
    const int chunk_columns = weights_.chunk_columns();
    for (int output = 0; output < cpu::kAmxStrip; output += kTileRows) {
      const int64_t row_tile = row_tile_of(weights_, first_output + output);
      for (int done = 0; done < depth; done += chunk_columns) {
        weights_.load(row_tile, (first_input + done) / chunk_columns, chunk);
        decode_(weights_, chunk, 0, chunk.steps >> weights_.step_shift,
                &cpu::OPKILN_SIMD::tile_of(steps + done / kTileColumns, output));
      }
    }
  }

 private:
  const TileMatrix& weights_;
  Decode* decode_;
};

// For one block of tokens, a trip through L2 would cost a weight more than its product does. So a
// step is decoded into L1 and multiplied from there, and the sums stay in their tiles.
class StreamedProduct {
 public:
  StreamedProduct(const FloatRows& x, const TileMatrix& weights, const cpu::AmxKernel& kernel)
      : tokens_(x.rows),
        inputs_(x, kAmxBlock),
        weights_(weights),
        decode_(decoder_of(weights)),
        kernel_(kernel) {}

  Status run(cpu::OPKILN_SIMD::PrepareValues* prepare, const std::optional<TensorView>& bias,
             const FloatRows& y, Context& context) {
    OPKILN_TRY(inputs_.pack(prepare, context));
    context.parallel_ranges(y.columns, kAmxStrip, [&](int64_t strip, int64_t /*end*/) {
      alignas(64) float sums[kAmxBlock * kAmxStrip];
      kernel_.begin();
      for (int output = 0; output < kAmxStrip; output += kAmxBlock) {
        run_block(strip + output, sums + output);
      }
      kernel_.end();
      cpu::OPKILN_SIMD::store_sums<kAmxStrip>(sums, tokens_, bias, y, 0, strip);
    });
    return Status::success();
  }

 private:
  void run_block(int64_t first_output, float* sums) const {
    // Tiles can't load what is still in the store buffer, so the product stays a step behind.
    AmxStep decoded[2];
    const AmxStep* const x = inputs_.chunk_of(0, 0);
    const auto multiply = [&](int64_t step, bool is_last) {
      kernel_.multiply({x + step, decoded + step % 2, 1, tokens_ <= cpu::kAmxRows, false, sums, 0,
                        0, step > 0, !is_last});
    };
    Chunk chunks[2];
    int64_t step = 0;
    for (int64_t index = 0; index < weights_.chunks(); ++index) {
      for (int half = 0; half < 2; ++half) {
        weights_.load(row_tile_of(weights_, first_output + half * kTileRows), index, chunks[half]);
      }
      for (int tile = 0; tile < chunks[0].steps >> weights_.step_shift; ++tile, ++step) {
        decode_(weights_, chunks[0], tile, tile + 1, decoded[step % 2].tiles);
        if (step > 0) multiply(step - 1, false);
        decode_(weights_, chunks[1], tile, tile + 1, decoded[step % 2].tiles + 1);
      }
    }
    multiply(step - 1, true);
  }

  const int64_t tokens_;
  cpu::OPKILN_SIMD::AmxInputs inputs_;
  const TileMatrix& weights_;
  Decode* const decode_;
  const cpu::AmxKernel& kernel_;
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
  const FloatRows input(x, weights.permutation);
  const auto prepare = rounds_to_int8 ? round_blocks : nullptr;
  if (input.rows <= kAmxBlock) {
    return StreamedProduct(input, weights, kernel).run(prepare, bias, FloatRows(y), context);
  }
  return amx_gemm(input, prepare, DecodedPairs(weights), bias, FloatRows(y), context, kernel);
}

}  // namespace opkiln::quant::OPKILN_SIMD
