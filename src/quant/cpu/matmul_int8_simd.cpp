#include <algorithm>

#include "quant/cpu/int8_dot.h"
#include "quant/cpu/int8_steps.h"
#include "quant/cpu/int8_token.h"
#include "quant/cpu/matmul.h"
#include "quant/cpu/streaming.h"
#include "quant/visit_bits.h"

namespace opkiln::quant::OPKILN_SIMD {
namespace {

constexpr int kPanelRows = kPanelVectors * kLanes;

// A task's activations stay in L2 from one strip of rows to the next.
constexpr int64_t kTaskActivationBytes = 600 << 10;

// Past this, unpacking once into a panel is cheaper than unpacking for every few tokens. Nothing
// was timed on Arm, where panels may also have a faster instruction.
int64_t most_streamed_tokens(int bits) {
  if (kLanes == 4) return kStreamedTokens;
  const bool is_quick_to_unpack = kLanes == 16 || (bits & (bits - 1)) == 0;
  return is_quick_to_unpack ? kMostStreamedSlots : 2 * kStreamedTokens;
}

template <int Operands>
struct PanelStep {
  U32 operands[Operands][kPanelVectors];
  F32 scales[kPanelVectors];
  F32 offsets[kPanelVectors];
};

// Adds the products of the steps in [first, end) to sums[token][row]. `source` gives each step's
// operands, scales and offsets. Integer sums are exact, and each step ends in one float
// multiply-add.
template <class Dot, int Tokens, class Source, int Vectors = Source::kVectors>
OPKILN_ALWAYS_INLINE void accumulate(const Source& source, int64_t first, int64_t end,
                                     bool has_offsets, const Int8Step* x, float* sums) {
  // Where both kinds of sum don't fit in registers, the floats stay in memory.
  constexpr bool kInRegisters = 2 * Tokens * Vectors + 8 <= simd::kRegisters;
  F32 totals[Tokens][Vectors];
  const auto each_sum = [&](const auto& body) __attribute__((always_inline)) {
    OPKILN_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      OPKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) body(t, v, sums + (t * Vectors + v) * kLanes);
    }
  };
  if (kInRegisters) each_sum([&](int t, int v, float* sum) { totals[t][v] = simd::load(sum); });
  for (int64_t step = first; step < end; ++step) {
    // Or the compiler would keep a second copy of the sums on the stack.
    if (!kInRegisters) asm volatile("" : "+r"(sums));
    I32 dots[Tokens][Vectors];
    Dot::multiply(source.operands(step), x + step, dots);
    const auto add_step = [&](const F32* offsets) __attribute__((always_inline)) {
      F32 scales[Vectors];
      source.scales(step, scales);
      each_sum([&](int t, int v, float* sum) {
        const Int8Step& token = x[t * kChunkSteps + step];
        F32 total = kInRegisters ? totals[t][v] : simd::load(sum);
        total = simd::fma(simd::to_float(dots[t][v]), scales[v] * token.scale, total);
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

template <int Bits, int StreamCount>
struct PackedSource {
  static constexpr int kVectors = kTileVectors;
  const Chunk* chunk;
  int step_shift;
  int group_shift;

  OPKILN_ALWAYS_INLINE auto operands(int64_t step) const {
    const uint32_t* tile = chunk->tiles + (step >> step_shift) * Bits * kTileRows;
    fetch_upcoming<Bits, StreamCount>(reinterpret_cast<uintptr_t>(tile));
    return [tile](int index, int v) __attribute__((always_inline)) {
      return Dot<Bits>::operand(tile + v * kLanes, index);
    };
  }
  void scales(int64_t step, F32* values) const {
    chunk->scales.read(step, step >> group_shift, values);
  }
  void offsets(int64_t step, F32* values) const {
    chunk->offsets.read(step, step >> group_shift, values);
  }
};

template <int Bits, int Tokens>
__attribute__((flatten)) void stream_kernel(const TileMatrix& weights, const Chunk* chunks,
                                            int streams, const Int8Step* __restrict x,
                                            float* __restrict sums) {
  PackedSource<Bits, streams_for(Tokens)> source{chunks, weights.step_shift, weights.group_shift};
  const int steps = chunks->steps;
  const bool has_offsets = weights.has_offsets;
  if constexpr (streams_for(Tokens) == 1) {
    accumulate<Dot<Bits>, Tokens>(source, 0, steps, has_offsets, x, sums);
  } else {
    for (int64_t step = 0; step < steps; ++step) {
      source.chunk = chunks;
      accumulate<Dot<Bits>, Tokens>(source, step, step + 1, has_offsets, x, sums);
      if (streams == 1) continue;
      source.chunk = chunks + 1;
      accumulate<Dot<Bits>, Tokens>(source, step, step + 1, has_offsets, x,
                                    sums + Tokens * kTileRows);
    }
  }
}

// Weights of the next panel, which a call fetches at its own pace.
struct Upcoming {
  uintptr_t address;
  int bytes_per_step;
};

template <int Operands, int Tokens>
struct PanelSource {
  static constexpr int kVectors = kPanelVectors;
  const PanelStep<Operands>* panel;
  const Int8Step* next_tokens;
  Upcoming upcoming;

  OPKILN_ALWAYS_INLINE auto operands(int64_t step) const {
    constexpr int64_t kBytes = Tokens * sizeof(Int8Step);
    prefetch(next_tokens, step * kBytes, kBytes);
    prefetch_address(upcoming.address + step * upcoming.bytes_per_step, upcoming.bytes_per_step);
    return [this, step](int index, int v) { return panel[step].operands[index][v]; };
  }
  void scales(int64_t step, F32* values) const { copy(panel[step].scales, values); }
  void offsets(int64_t step, F32* values) const { copy(panel[step].offsets, values); }

  static void copy(const F32* source, F32* values) {
    OPKILN_UNROLL
    for (int v = 0; v < kVectors; ++v) values[v] = source[v];
  }
};

template <int Class, int Tokens, bool HasOffsets>
__attribute__((flatten, noinline)) void panel_kernel(const PanelStep<Dot<Class>::kOperands>* panel,
                                                     int steps, const Int8Step* x,
                                                     Upcoming upcoming, float* sums) {
  accumulate<PanelDot<Class>, Tokens>(
      PanelSource<Dot<Class>::kOperands, Tokens>{panel, x + Tokens * kChunkSteps, upcoming}, 0,
      steps, HasOffsets, x, sums);
}

// Unpacks a chunk into the panel's vectors from `first_vector` on.
template <int Bits>
void unpack_chunk(const TileMatrix& weights, const Chunk& chunk, int first_vector,
                  PanelStep<Dot<Bits>::kOperands>* panel) {
  constexpr int kTileWords = Bits * kTileRows;
  for (int step = 0; step < chunk.steps; ++step) {
    const uint32_t* tile = chunk.tiles + (step >> weights.step_shift) * kTileWords;
    OPKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      U32 operands[Dot<Bits>::kOperands];
      OPKILN_UNROLL
      for (int index = 0; index < Dot<Bits>::kOperands; ++index) {
        operands[index] = PanelDot<Bits>::operand(tile + v * kLanes, index);
      }
      OPKILN_UNROLL
      for (int index = 0; index < Dot<Bits>::kOperands; ++index) {
        panel[step].operands[index][first_vector + v] = operands[index];
      }
    }
    const int group = step >> weights.group_shift;
    chunk.scales.read(step, group, panel[step].scales + first_vector);
    if (weights.has_offsets) chunk.offsets.read(step, group, panel[step].offsets + first_vector);
  }
}

// Adds to sums[slot][row] the products of kPanelRows rows with `slots` slots.
template <int Bits>
void multiply_strip(const TileMatrix& weights, int64_t first_row, const StepGrid<Int8Step>& x,
                    int64_t first_slot, int64_t slots, float* sums) {
  PanelStep<Dot<Bits>::kOperands> panel[kChunkSteps];
  constexpr int kPanelTokens = Dot<Bits>::kPanelTokens;
  Chunk chunk;
  // The calls share the fetching of the next chunk from each row of tiles.
  constexpr int kRowTiles = kPanelRows / kTileRows;
  const int step_bytes = kTileBytes<Bits> >> weights.step_shift;
  const int64_t calls = ceil_div(slots, kPanelTokens);
  const auto share =
      static_cast<int>(round_up(ceil_div(step_bytes, std::max<int64_t>(calls / kRowTiles, 1)), 32));
  for (int64_t index = 0; index < x.chunks; ++index) {
    uintptr_t next[kRowTiles];
    for (int row = 0; row < kPanelRows; row += kTileRows) {
      // Past the last row, any real tile will do.
      weights.load(std::min((first_row + row) / kTileRows, weights.row_tiles() - 1), index, chunk);
      unpack_chunk<Bits>(weights, chunk, row / kLanes, panel);
      next[row / kTileRows] = reinterpret_cast<uintptr_t>(chunk.tiles) + chunk.steps * step_bytes;
    }
    for (int64_t call = 0; call < calls; ++call) {
      const int64_t slot = call * kPanelTokens;
      const int64_t fetched = call / kRowTiles * share;
      const Upcoming upcoming{next[call % kRowTiles] + fetched * kChunkSteps,
                              fetched < step_bytes ? share : 0};
      cpu::visit_count<kPanelTokens>(slots - slot, [&](auto tokens) {
        constexpr int kClass = Dot<Bits>::kClass;
        const auto kernel = weights.has_offsets ? panel_kernel<kClass, tokens(), true>
                                                : panel_kernel<kClass, tokens(), false>;
        kernel(panel, chunk.steps, x.at(index, first_slot + slot), upcoming,
               sums + slot * kPanelRows);
      });
    }
  }
}

// Tokens are cut into blocks. With one scale for each token, x = scale * (q - zero), and the zero
// needs the sum of each row of weights: so each block's first slot holds a token of ones.
class Int8Product {
 public:
  Int8Product(const TensorView& x, const PackedMatrix& weights, bool per_token,
              const std::optional<TensorView>& bias, const TensorView& y)
      : x_(x, weights.permutation),
        y_(y),
        weights_(weights),
        bias_(bias),
        ones_(per_token ? 1 : 0) {}

  Status run(Context& context) {
    return x_.rows + ones_ <= most_streamed_tokens(weights_.bits) ? run_streamed(context)
                                                                  : run_panels(context);
  }

 private:
  Status run_streamed(Context& context) {
    block_slots_ = streamed_slots(x_.rows + ones_);
    OPKILN_TRY(round_activations(context));
    for (int64_t slot = x_.rows + ones_; slot < block_slots_; ++slot) grid_.clear(slot);
    const auto finish_rows = [&](float* sums, int64_t first_row) {
      finish<kTileRows>(sums, 0, first_row);
    };
    if (TokenKernel* const kernel = block_slots_ == 1 ? int8_token_kernel(weights_) : nullptr) {
      const auto multiply = [&](const Streams& streams, float* sums) {
        kernel(weights_, streams, grid_.steps, sums);
      };
      share_rows(weights_, 1, kMostStreams, context, multiply, finish_rows);
      return Status::success();
    }
    const auto kernel_for = [&](int64_t slots) {
      return visit_bits(weights_.bits, [&](auto bits) {
        constexpr int kBits = bits();
        return visit_streamed_slots(slots,
                                    [](auto count) { return &stream_kernel<kBits, count()>; });
      });
    };
    stream_weights(weights_, grid_, kernel_for, context, finish_rows);
    return Status::success();
  }

  Status run_panels(Context& context) {
    const int panel_tokens =
        visit_bits(weights_.bits, [](auto bits) { return Dot<bits()>::kPanelTokens; });
    const int64_t strips = ceil_div(weights_.rows, kPanelRows);
    const int64_t token_bytes = (weights_.steps() + 1) * static_cast<int64_t>(sizeof(Int8Step));
    const int64_t most = std::clamp<int64_t>(kTaskActivationBytes / token_bytes, 96, 384);
    block_slots_ =
        cpu::tokens_per_task(x_.rows + ones_, most, panel_tokens, strips, context.threads());
    OPKILN_TRY(round_activations(context));

    float* workspaces = nullptr;
    const int64_t workspace = block_slots_ * kPanelRows;
    OPKILN_TRY(context.scratch(workspaces, workspace * context.threads()));
    const auto multiply =
        visit_bits(weights_.bits, [](auto bits) { return &multiply_strip<bits()>; });
    const int64_t strip_bytes = weights_.columns * weights_.bits * kPanelRows / 8;
    const cpu::ShrinkingTasks tasks(blocks() * strips, strip_bytes * block_slots_,
                                    context.threads(), 1);
    context.parallel_for(tasks.count(), [&](int64_t task, int worker) {
      float* sums = workspaces + worker * workspace;
      for (auto [item, end] = tasks.range(task); item < end; ++item) {
        const int64_t block = item / strips;
        const int64_t slots = tokens_of(block) + ones_;
        const int64_t first_row = item % strips * kPanelRows;
        std::fill_n(sums, slots * kPanelRows, 0.0F);
        multiply(weights_, first_row, grid_, block * block_slots_, slots, sums);
        finish<kPanelRows>(sums, block, first_row);
      }
    });
    return Status::success();
  }

  Status round_activations(Context& context) {
    grid_ = {nullptr, weights_.chunks(), blocks() * block_slots_};
    OPKILN_TRY(grid_.allocate(context));
    if (ones_ != 0) OPKILN_TRY(context.scratch(roundings_, x_.rows));
    const int code_bias =
        visit_bits(weights_.bits, [](auto bits) { return Dot<bits()>::kCodeBias; });
    const StepWriter writer{x_, weights_, grid_, weights_.zero_point - code_bias};
    context.parallel_ranges(x_.rows, 16384 / (x_.columns + 1), [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        const int64_t place = token % block_tokens();
        const int64_t slot = token / block_tokens() * block_slots_ + ones_ + place;
        if (ones_ == 0) {
          writer.round_blocks(token, slot);
          continue;
        }
        if (place == 0) writer.write_ones(slot - 1);
        roundings_[token] = writer.round_token(token, slot);
      }
    });
    return Status::success();
  }

  template <int Rows>
  void finish(float* sums, int64_t block, int64_t first_row) const {
    const int64_t first_token = block * block_tokens();
    const int64_t tokens = tokens_of(block);
    for (int64_t token = 0; ones_ != 0 && token < tokens; ++token) {
      const Rounding& rounding = roundings_[first_token + token];
      for (int row = 0; row < Rows; row += kLanes) {
        float* sum = sums + (token + 1) * Rows + row;
        const F32 centred =
            simd::fma(simd::load(sums + row), simd::splat(-rounding.zero), simd::load(sum));
        simd::store(sum, centred * rounding.scale);
      }
    }
    store_sums<Rows>(sums + ones_ * Rows, tokens, bias_, y_, first_token, first_row);
  }

  int64_t block_tokens() const { return block_slots_ - ones_; }
  int64_t blocks() const { return ceil_div(x_.rows, block_tokens()); }
  int64_t tokens_of(int64_t block) const {
    return std::min(block_tokens(), x_.rows - block * block_tokens());
  }

  const FloatRows x_;
  const FloatRows y_;
  const PackedMatrix& weights_;
  const std::optional<TensorView>& bias_;
  const int ones_;
  int64_t block_slots_ = 0;
  StepGrid<Int8Step> grid_;
  Rounding* roundings_ = nullptr;
};

}  // namespace

Status matmul_int8(const TensorView& x, const PackedMatrix& weights, bool per_token,
                   const std::optional<TensorView>& bias, const TensorView& y, Context& context) {
  if (y.numel() == 0) return Status::success();
  return Int8Product(x, weights, per_token, bias, y).run(context);
}

}  // namespace opkiln::quant::OPKILN_SIMD
