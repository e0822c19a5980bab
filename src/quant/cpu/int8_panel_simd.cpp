#include "quant/cpu/int8_panel.h"

#include <algorithm>

#include "quant/cpu/int8_accumulate.h"

namespace opkiln::quant::OPKILN_SIMD {
namespace {

constexpr int kPanelVectors = kPanelRows / kLanes;
// Arm goes over a panel in two halves, so that both kinds of sum stay in registers. The passes
// share the prefetching.
constexpr int kPasses = kLanes == 4 ? 2 : 1;

// A step is a tile's eight quads or, with groups of 16, four.
template <int Operands>
struct PanelStep {
  U32 operands[Operands][kPanelVectors];
  F32 scales[kPanelVectors];
  F32 offsets[kPanelVectors];
};

template <class Dot, int Quads>
using StepOf = PanelStep<Dot::kPlanes * Quads>;

// Weights of the next panel, which a call fetches at its own pace.
struct Upcoming {
  uintptr_t address;
  int bytes_per_step;
};

template <class Dot, int Quads, int Tokens, bool HasOffsets, int Pass>
struct PanelSource {
  static constexpr int kVectors = kPanelVectors / kPasses;
  static constexpr int kFirst = Pass * kVectors;
  static constexpr int kStepQuads = Quads;
  // Where there are offsets, they take the zero point off too, which saves an add for each sum.
  static constexpr bool kStarts = !HasOffsets;
  const StepOf<Dot, Quads>* panel;
  const Int8Step* next_tokens;
  Upcoming upcoming;

  static int64_t sum_offset(int token, int vector) {
    return token * kPanelRows + (kFirst + vector) * kLanes;
  }
  OPKILN_ALWAYS_INLINE auto operands(int64_t step) const {
    constexpr int64_t kBytes = Tokens * sizeof(Int8Step) / kPasses;
    const int64_t turn = Pass * kChunkSteps + step;
    const int bytes = upcoming.bytes_per_step / kPasses;
    prefetch(next_tokens, turn * kBytes, kBytes);
    prefetch_address(upcoming.address + turn * bytes, bytes);
    return [this, step](int index, int v) { return panel[step].operands[index][kFirst + v]; };
  }
  void scales(int64_t step, F32* values) const { copy(panel[step].scales, values); }
  void offsets(int64_t step, F32* values) const { copy(panel[step].offsets, values); }

  static void copy(const F32* source, F32* values) {
    OPKILN_UNROLL
    for (int v = 0; v < kVectors; ++v) values[v] = source[kFirst + v];
  }
};

template <class Dot, int Quads, int Tokens, bool HasOffsets>
__attribute__((flatten, noinline)) void panel_kernel(const StepOf<Dot, Quads>* panel, int steps,
                                                     const Int8Step* x, Upcoming upcoming,
                                                     float* sums) {
  const Int8Step* const next = x + Tokens * kChunkSteps;
  accumulate<Dot, Tokens>(PanelSource<Dot, Quads, Tokens, HasOffsets, 0>{panel, next, upcoming}, 0,
                          steps, HasOffsets, x, sums);
  if constexpr (kPasses == 2) {
    accumulate<Dot, Tokens>(PanelSource<Dot, Quads, Tokens, HasOffsets, 1>{panel, next, upcoming},
                            0, steps, HasOffsets, x, sums);
  }
}

// Operand `index` of a tile's step. A half's codes are every other byte of all eight quads, and are
// joined as StepWriter joins the activations.
template <class Dot, int Quads>
OPKILN_ALWAYS_INLINE U32 step_operand(const uint32_t* words, int half, int index,
                                      const LevelTable& table) {
  if constexpr (Quads == kQuads) {
    return operand_of<Dot>(words, index, table);
  } else {
    constexpr uint32_t kEven = 0x00ff00ffU;
    const U32 first = Dot::quad(words, index / Quads, index % Quads, table);
    const U32 second = Dot::quad(words, index / Quads, index % Quads + Quads, table);
    return half == 0 ? (first & kEven) | (second << 8 & ~kEven)
                     : (first >> 8 & kEven) | (second & ~kEven);
  }
}

// Unpacks a chunk into the panel's vectors from `first_vector` on.
template <class Dot, int Quads>
void unpack_chunk(const TileMatrix& weights, const Chunk& chunk, int first_vector,
                  StepOf<Dot, Quads>* panel) {
  constexpr int kOperands = Dot::kPlanes * Quads;
  constexpr int kHalves = kQuads / Quads;
  // Copies, which the stores to the panel can't change.
  const uint32_t* tile = chunk.tiles;
  const int group_shift = weights.group_shift;
  const bool has_offsets = weights.has_offsets;
  const float minus_zero =
      weights.table.unit * static_cast<float>(Dot::kCodeBias - weights.zero_point);
  for (int64_t first = 0, steps = chunk.steps; first < steps;
       first += kHalves, tile += Dot::kBits * kTileRows) {
    OPKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      U32 operands[kHalves][kOperands];
      OPKILN_UNROLL
      for (int at = 0; at < kHalves * kOperands; ++at) {
        operands[at % kHalves][at / kHalves] =
            step_operand<Dot, Quads>(tile + v * kLanes, at % kHalves, at / kHalves, weights.table);
      }
      OPKILN_UNROLL
      for (int at = 0; at < kHalves * kOperands; ++at) {
        panel[first + at % kHalves].operands[at / kHalves][first_vector + v] =
            Dot::Panel::arranged(operands[at % kHalves], at / kHalves);
      }
    }
    for (int64_t step = first; step < first + kHalves; ++step) {
      F32* const scales = panel[step].scales + first_vector;
      F32* const offsets = panel[step].offsets + first_vector;
      chunk.scales.read(step, step >> group_shift, scales);
      if (!has_offsets) continue;
      chunk.offsets.read(step, step >> group_shift, offsets);
      OPKILN_UNROLL
      for (int v = 0; v < kTileVectors; ++v)
        offsets[v] = simd::fma(scales[v], simd::splat(minus_zero), offsets[v]);
    }
  }
}

template <class Dot, int Quads>
void multiply_strip(const TileMatrix& weights, int64_t first_row, const StepGrid<Int8Step>& x,
                    int64_t first_slot, int64_t slots, float* sums) {
  StepOf<Dot, Quads> panel[kChunkSteps];
  constexpr int kPanelTokens = Dot::Panel::kPanelTokens;
  Chunk chunk;
  // The calls share the fetching of the next chunk from each row of tiles.
  constexpr int kRowTiles = kPanelRows / kTileRows;
  const int step_bytes = kTileBytes<Dot::kBits> * Quads / kQuads;
  const int64_t calls = ceil_div(slots, kPanelTokens);
  const auto share =
      static_cast<int>(round_up(ceil_div(step_bytes, std::max<int64_t>(calls / kRowTiles, 1)), 32));
  for (int64_t index = 0; index < x.chunks; ++index) {
    uintptr_t next[kRowTiles];
    for (int row = 0; row < kPanelRows; row += kTileRows) {
      // Past the last row, any real tile will do.
      weights.load(std::min((first_row + row) / kTileRows, weights.row_tiles() - 1), index, chunk);
      unpack_chunk<Dot, Quads>(weights, chunk, row / kLanes, panel);
      next[row / kTileRows] = reinterpret_cast<uintptr_t>(chunk.tiles) + chunk.steps * step_bytes;
    }
    for (int64_t call = 0; call < calls; ++call) {
      const int64_t slot = call * kPanelTokens;
      const int64_t fetched = call / kRowTiles * share;
      const Upcoming upcoming{next[call % kRowTiles] + fetched * kChunkSteps,
                              fetched < step_bytes ? share : 0};
      cpu::visit_count<kPanelTokens>(slots - slot, [&](auto tokens) {
        using Panel = typename Dot::Panel;
        const auto kernel = weights.has_offsets ? panel_kernel<Panel, Quads, tokens(), true>
                                                : panel_kernel<Panel, Quads, tokens(), false>;
        kernel(panel, chunk.steps, x.at(index, first_slot + slot), upcoming,
               sums + slot * kPanelRows);
      });
    }
  }
}

}  // namespace

StripKernel int8_strip_kernel(const TileMatrix& weights, Isa isa) {
  return visit_dot(isa, weights, [&](auto dot) {
    using Dot = decltype(dot);
    return StripKernel{
        weights.step_shift == 0 ? &multiply_strip<Dot, kQuads> : &multiply_strip<Dot, kQuads / 2>,
        Dot::Panel::kPanelTokens};
  });
}

}  // namespace opkiln::quant::OPKILN_SIMD
