#include <algorithm>
#include <array>

#include "quant/cpu/int8_accumulate.h"
#include "quant/cpu/int8_panel.h"
#include "quant/cpu/int8_steps.h"
#include "quant/cpu/matmul.h"
#include "quant/cpu/streaming.h"
#include "quant/cpu/token.h"

namespace opkiln::quant::OPKILN_SIMD {
namespace {

// A task's activations stay in L2 from one strip of rows to the next.
constexpr int64_t kTaskActivationBytes = 600 << 10;

int64_t most_streamed_tokens(const TileMatrix& weights, Isa isa) {
  const bool is_quick = (weights.bits & (weights.bits - 1)) == 0 && weights.step_shift == 0 &&
                        (!weights.has_table() || weights.table.is_narrow);
  return is_quick ? crossovers(isa).quick_int8 : crossovers(isa).other_int8;
}

template <class Dot, int StreamCount>
struct PackedSource {
  static constexpr int kVectors = kJoinedVectors;
  static constexpr int kStepQuads = kQuads;
  static constexpr bool kStarts = true;
  const Chunk* chunks;
  int64_t pitch;
  int step_shift;
  int group_shift;
  const LevelTable* table;

  int64_t sum_offset(int token, int vector) const { return offset_of_sums(token, vector, pitch); }
  OPKILN_ALWAYS_INLINE auto operands(int64_t step) const {
    std::array<const uint32_t*, kJoinedStreams> tiles{};
    OPKILN_UNROLL
    for (int stream = 0; stream < kJoinedStreams; ++stream) {
      tiles[stream] = chunks[stream].tiles + (step >> step_shift) * Dot::kBits * kTileRows;
    }
    return [ tiles, table = table ](int index, int v) __attribute__((always_inline)) {
      const uint32_t* tile = tiles[v / kTileVectors];
      const uintptr_t upcoming = reinterpret_cast<uintptr_t>(tile) + kBytesAhead<StreamCount>;
      return streamed_operand<Dot>(tile, index, v % kTileVectors, *table,
                                   [=](int64_t line) { return upcoming + line * 64; });
    };
  }
  void scales(int64_t step, F32* values) const {
    read_joined(chunks, &Chunk::scales, step, group_shift, values);
  }
  void offsets(int64_t step, F32* values) const {
    read_joined(chunks, &Chunk::offsets, step, group_shift, values);
  }
};

template <class Dot, int Tokens>
__attribute__((flatten)) void stream_kernel(const TileMatrix& weights, const Chunk* chunks,
                                            int streams, const Int8Step* __restrict x,
                                            float* __restrict sums, int64_t pitch) {
  PackedSource<Dot, streams_for(Tokens)> source{chunks, pitch, weights.step_shift,
                                                weights.group_shift, &weights.table};
  const int steps = chunks->steps;
  const bool has_offsets = weights.has_offsets;
  if constexpr (streams_for(Tokens) == kJoinedStreams) {
    accumulate<Dot, Tokens>(source, 0, steps, has_offsets, x, sums);
  } else {
    for (int64_t step = 0; step < steps; ++step) {
      source.chunks = chunks;
      accumulate<Dot, Tokens>(source, step, step + 1, has_offsets, x, sums);
      if (streams == 1) continue;
      source.chunks = chunks + 1;
      accumulate<Dot, Tokens>(source, step, step + 1, has_offsets, x, sums + Tokens * kTileRows);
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
    return x_.rows + ones_ <= most_streamed_tokens(weights_, context.isa()) ? run_streamed(context)
                                                                            : run_panels(context);
  }

 private:
  Status run_streamed(Context& context) {
    block_slots_ = streamed_slots(x_.rows + ones_);
    OPKILN_TRY(round_activations(context, false));
    for (int64_t slot = x_.rows + ones_; slot < block_slots_; ++slot) grid_.clear(slot);
    const auto finish_rows = [&](float* sums, int64_t first_row) {
      finish<kTileRows>(sums, 0, first_row);
    };
    if (const auto kernel =
            block_slots_ == 1 ? int8_token_kernel(weights_, context.isa()) : nullptr) {
      stream_token(weights_, grid_, y_, kernel, context, finish_rows);
      return Status::success();
    }
    const auto kernel_for = [&](int64_t slots) {
      return visit_dot(context.isa(), weights_, [&](auto dot) {
        using Dot = decltype(dot);
        return visit_streamed_slots(slots, [](auto count) { return &stream_kernel<Dot, count()>; });
      });
    };
    stream_weights(weights_, grid_, y_, kernel_for, context, finish_rows);
    return Status::success();
  }

  Status run_panels(Context& context) {
    const StripKernel kernel = int8_strip_kernel(weights_, context.isa());
    const int64_t strips = ceil_div(weights_.rows, kPanelRows);
    const int64_t token_bytes = (weights_.steps() + 1) * static_cast<int64_t>(sizeof(Int8Step));
    const int64_t most = std::clamp<int64_t>(kTaskActivationBytes / token_bytes, 96, 384);
    block_slots_ =
        cpu::tokens_per_task(x_.rows + ones_, most, kernel.tokens, strips, context.threads());
    OPKILN_TRY(round_activations(context, true));

    float* workspaces = nullptr;
    const int64_t workspace = cpu::worker_pitch<float>(block_slots_ * kPanelRows);
    OPKILN_TRY(context.scratch(workspaces, workspace * context.threads()));
    const int64_t strip_bytes = weights_.columns * weights_.bits * kPanelRows / 8;
    const cpu::ShrinkingTasks tasks(blocks() * strips, strip_bytes * block_slots_,
                                    context.threads());
    context.parallel_for(tasks.count(), [&](int64_t task, int worker) {
      float* sums = workspaces + worker * workspace;
      for (auto [item, end] = tasks.range(task); item < end; ++item) {
        const int64_t block = item / strips;
        const int64_t slots = tokens_of(block) + ones_;
        const int64_t first_row = item % strips * kPanelRows;
        std::fill_n(sums, slots * kPanelRows, 0.0F);
        kernel.multiply(weights_, first_row, grid_, block * block_slots_, slots, sums);
        finish<kPanelRows>(sums, block, first_row);
      }
    });
    return Status::success();
  }

  Status round_activations(Context& context, bool for_panels) {
    grid_ = {nullptr, weights_.chunks(), blocks() * block_slots_};
    OPKILN_TRY(grid_.allocate(context));
    if (ones_ != 0) OPKILN_TRY(context.scratch(roundings_, x_.rows));
    const int code_bias =
        visit_dot(context.isa(), weights_, [](auto dot) { return decltype(dot)::kCodeBias; });
    const StepWriter writer{x_, weights_, grid_, weights_.zero_point - code_bias, for_panels};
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
  if (!per_token && x.numel() != 0 && x.rows() > crossovers(context.isa()).int8_before_amx) {
    return matmul_amx(x, weights, true, bias, y, context, cpu::amx_kernel());
  }
  return Int8Product(x, weights, per_token, bias, y).run(context);
}

}  // namespace opkiln::quant::OPKILN_SIMD
