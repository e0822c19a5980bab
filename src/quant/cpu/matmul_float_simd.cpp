#include <algorithm>
#include <numeric>

#include "kernels/cpu/in_order.h"
#include "kernels/cpu/panel_gemm.h"
#include "quant/cpu/matmul.h"
#include "quant/cpu/token.h"

namespace opkiln::quant::OPKILN_SIMD {
namespace {

using cpu::OPKILN_SIMD::fma_in_order;
using cpu::OPKILN_SIMD::kPanelWidth;

// Each vector of codes costs an extraction and a conversion, then one FMA for each token. The
// vectors share each broadcast of an activation.
template <class Format, int Tokens>
OPKILN_ALWAYS_INLINE void multiply_step(const uint32_t* const* tiles, const FloatStep* x,
                                        const LevelTable& table,
                                        F32 (&dots)[Tokens][kJoinedVectors]) {
  // An FMA takes four cycles, so few tokens need several independent sums.
  constexpr int kChains = std::max(4 / (Tokens * kJoinedVectors), 1);
  F32 partial[Tokens][kJoinedVectors][kChains];
  OPKILN_UNROLL
  for (int index = 0; index < kTileColumns; ++index) {
    F32 codes[kJoinedVectors];
    OPKILN_UNROLL
    for (int v = 0; v < kJoinedVectors; ++v) {
      codes[v] =
          Format::codes_at(tiles[v / kTileVectors] + v % kTileVectors * kLanes, index, table);
    }
    OPKILN_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const FloatStep& step = x[t * kChunkSteps];
      const F32 value = simd::splat(step.values[Format::column_at(index)]);
      OPKILN_UNROLL
      for (int v = 0; v < kJoinedVectors; ++v) {
        F32& sum = partial[t][v][index % kChains];
        if (index == 0) sum = simd::splat(step.start);
        sum =
            index == 0 || index >= kChains ? fma_in_order(codes[v], value, sum) : codes[v] * value;
      }
    }
  }
  OPKILN_UNROLL
  for (int at = 0; at < Tokens * kJoinedVectors; ++at) {
    const F32* chains = partial[at / kJoinedVectors][at % kJoinedVectors];
    dots[at / kJoinedVectors][at % kJoinedVectors] =
        std::accumulate(chains + 1, chains + kChains, chains[0]);
  }
}

template <class Format, int Tokens>
__attribute__((flatten)) void stream_kernel(const TileMatrix& weights, const Chunk* chunks,
                                            int streams, const FloatStep* x, float* sums,
                                            int64_t pitch) {
  const int step_shift = weights.step_shift;
  const int group_shift = weights.group_shift;
  const bool has_offsets = weights.has_offsets;
  const int steps = chunks->steps;
  for (int64_t step = 0; step < steps; ++step, ++x) {
    const int64_t distance = (step >> step_shift) * Format::kBits * kTileRows;
    float* own = sums;
    for (const Chunk* joined = chunks; joined != chunks + streams;
         joined += kJoinedStreams, own += kJoinedStreams * pitch) {
      const uint32_t* tiles[kJoinedStreams];
      OPKILN_UNROLL
      for (int stream = 0; stream < kJoinedStreams; ++stream) {
        tiles[stream] = joined[stream].tiles + distance;
        prefetch_upcoming<Format::kBits, streams_for(Tokens)>(joined[stream].upcoming +
                                                              distance * 4);
      }
      // Or the compiler broadcasts the activations once for all streams, onto the stack.
      cpu::hide_invariant(x);
      F32 dots[Tokens][kJoinedVectors];
      multiply_step<Format>(tiles, x, weights.table, dots);
      const auto add = [&](StepValues Chunk::*kind, const auto& factor) {
        F32 rows[kJoinedVectors];
        read_joined(joined, kind, step, group_shift, rows);
        OPKILN_UNROLL
        for (int at = 0; at < Tokens * kJoinedVectors; ++at) {
          const int t = at / kJoinedVectors;
          const int v = at % kJoinedVectors;
          float* sum = own + offset_of_sums(t, v, pitch);
          simd::store(sum, simd::fma(factor(t, v), rows[v], simd::load(sum)));
        }
      };
      add(&Chunk::scales, [&](int t, int v) { return dots[t][v]; });
      if (!has_offsets) continue;
      add(&Chunk::offsets, [&](int t, int /*v*/) { return simd::splat(x[t * kChunkSteps].sum); });
    }
  }
}

// Writes a chunk's weights to 16 columns of a panel.
template <class Format>
void dequantize_chunk(const TileMatrix& weights, const Chunk& chunk, float* panel) {
  constexpr int kTileWords = Format::kBits * kTileRows;
  const int shift = weights.step_shift;
  [[maybe_unused]] const I32 zero_point = simd::splat(weights.zero_point);
  for (int index = 0; index < chunk.steps >> shift; ++index) {
    const uint32_t* tile = chunk.tiles + index * kTileWords;
    prefetch_upcoming<Format::kBits>(chunk.upcoming + index * kTileBytes<Format::kBits>);
    F32 scales[2][kTileVectors];
    F32 offsets[2][kTileVectors] = {};
    for (int half = 0; half < 2; ++half) {
      const int step = (index << shift) + (half & shift);
      chunk.scales.read(step, step >> weights.group_shift, scales[half]);
      if (weights.has_offsets) chunk.offsets.read(step, step >> weights.group_shift, offsets[half]);
    }
    for (int lane = 0; lane < kTileRows; lane += kLanes) {
      OPKILN_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) {
        F32 centred[4];
        OPKILN_UNROLL
        for (int byte = 0; byte < 4; ++byte) {
          if constexpr (Format::kGivesLevels) {
            centred[byte] = weights.table.level(tile + lane, quad, byte);
          } else {
            const U32 codes = unpack_quad<Format::kBits>(tile + lane, quad);
            centred[byte] = simd::to_float(byte_of(codes, byte) - zero_point);
          }
        }
        OPKILN_UNROLL
        for (int byte = 0; byte < 4; ++byte) {
          const int k = Format::column(quad, byte);
          simd::store(panel + (index * kTileColumns + k) * kPanelWidth + lane,
                      simd::fma(scales[k / 16][lane / kLanes], centred[byte],
                                offsets[k / 16][lane / kLanes]));
        }
      }
    }
  }
}

class DequantizedPanels final : public cpu::OPKILN_SIMD::PanelSource {
 public:
  explicit DequantizedPanels(const TileMatrix& weights)
      : weights_(weights), dequantize_(visit_format(weights, [](auto format) {
          return &dequantize_chunk<decltype(format)>;
        })) {}

  void fill(int64_t first_output, int64_t first_input, int depth, float* panel) const override {
    Chunk chunk;
    const int chunk_columns = weights_.chunk_columns();
    for (int row = 0; row < kPanelWidth; row += kTileRows) {
      // Past the last row, any real tile will do.
      const int64_t row_tile = std::min((first_output + row) / kTileRows, weights_.row_tiles() - 1);
      for (int done = 0; done < depth; done += chunk_columns) {
        weights_.load(row_tile, (first_input + done) / chunk_columns, chunk);
        dequantize_(weights_, chunk, panel + done * kPanelWidth + row);
      }
    }
  }

 private:
  const TileMatrix& weights_;
  void (*dequantize_)(const TileMatrix&, const Chunk&, float*);
};

}  // namespace

Status matmul_float(const TensorView& x, const TileMatrix& weights,
                    const std::optional<TensorView>& bias, const TensorView& y, Context& context) {
  const FloatRows input(x, weights.permutation);
  const FloatRows output(y);
  if (y.numel() == 0) return Status::success();
  const auto& most = crossovers(context.isa());
  if (x.dtype == DType::kBFloat16 && x.numel() != 0 && input.rows > most.bfloat16_before_amx) {
    return matmul_amx(x, weights, false, bias, y, context, cpu::amx_kernel());
  }
  const bool is_quick = weights.bits == 4 && (kLanes == 16 || !weights.has_table());
  if (input.rows > (is_quick ? most.four_bit_float : most.other_float)) {
    return panel_gemm(input, DequantizedPanels(weights), bias, output, context);
  }

  StepGrid<FloatStep> grid{nullptr, weights.chunks(), streamed_slots(input.rows)};
  OPKILN_TRY(grid.allocate(context));
  for (int64_t slot = 0; slot < grid.slots; ++slot) {
    slot < input.rows ? prepare_token(input, slot, weights, grid) : grid.clear(slot);
  }
  const auto kernel_for = [&](int64_t slots) {
    return visit_streamed_format(weights, [&](auto format) {
      return visit_streamed_slots(
          slots, [](auto count) { return &stream_kernel<decltype(format), count()>; });
    });
  };
  stream_weights(weights, grid, output, kernel_for, context, [&](float* sums, int64_t first_row) {
    store_sums<kTileRows>(sums, input.rows, bias, output, 0, first_row);
  });
  return Status::success();
}

Status matmul_float(const TensorView& x, const PackedMatrix& weights,
                    const std::optional<TensorView>& bias, const TensorView& y, Context& context) {
  const auto kernel = x.rows() == 1 && y.numel() != 0 ? float_token_kernel(weights) : nullptr;
  if (kernel == nullptr) {
    return matmul_float(x, static_cast<const TileMatrix&>(weights), bias, y, context);
  }
  const FloatRows output(y);
  StepGrid<FloatStep> grid{nullptr, weights.chunks(), 1};
  OPKILN_TRY(grid.allocate(context));
  prepare_token(FloatRows(x, weights.permutation), 0, weights, grid);
  stream_token(weights, grid, output, kernel, context, [&](float* sums, int64_t first_row) {
    store_sums<kTileRows>(sums, 1, bias, output, 0, first_row);
  });
  return Status::success();
}

}  // namespace opkiln::quant::OPKILN_SIMD
