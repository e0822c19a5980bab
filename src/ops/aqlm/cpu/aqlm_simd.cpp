// Chooses a kernel, and has the two that take any weight: a few tokens meet a few expanded rows at
// a time, and many tokens, and gradients, go through expanded panels.
#include "ops/aqlm/aqlm.h"

#include <algorithm>

#include "kernels/cpu/blocking.h"
#include "kernels/cpu/panel_gemm.h"
#include "kernels/cpu/transpose.h"
#include "ops/aqlm/cpu/batch_lookup.h"
#include "ops/aqlm/cpu/direct.h"
#include "ops/aqlm/cpu/expand.h"
#include "ops/aqlm/cpu/lookup.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using namespace cpu::OPKILN_SIMD;
using simd::F32;
using simd::kLanes;

constexpr int kDotRows = 4;
constexpr int kDotTokens = simd::kRegisters / 8;
constexpr int kDotDepth = 1024;
constexpr int kStripRows = 16;
// Past this, transposing the weight into panels costs less than the dots' extra loads.
constexpr int kMostDotTokens = 16;

template <int Tokens>
void add_dots(const float (&w)[kDotRows][kDotDepth], const float* x, int64_t x_stride,
              int64_t depth, float* sums) {
  F32 dots[Tokens][kDotRows] = {};
  for (int64_t k = 0; k < depth; k += kLanes) {
    OPKILN_UNROLL
    for (int row = 0; row < kDotRows; ++row) {
      F32 weights = simd::load(w[row] + k);
      simd::pin(weights);
      OPKILN_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        dots[t][row] = simd::fma(weights, simd::load(x + t * x_stride + k), dots[t][row]);
      }
    }
  }
  OPKILN_UNROLL
  for (int t = 0; t < Tokens; ++t) {
    OPKILN_UNROLL
    for (int row = 0; row < kDotRows; ++row) {
      sums[t * kStripRows + row] += simd::reduce_sum(dots[t][row]);
    }
  }
}

// Codes pick lines at random. Memory gives a large codebook much sooner if prefetched in order.
void read_codebooks_ahead(const AqlmLinearArgs& args, const AqlmWeight& weight, Context& context) {
  constexpr int64_t kTaskBytes = 256 << 10;
  const int64_t bytes = args.codebooks.numel() * size_of(args.codebooks.dtype);
  if (weight.code_bytes == 1 || args.codes.numel() < int64_t{weight.books} * weight.entries) return;
  const volatile auto* data = static_cast<const volatile char*>(weight.codebooks);
  context.parallel_ranges(bytes, kTaskBytes, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; at += 64) static_cast<void>(data[at]);
  });
}

Status multiply_by_dots(const AqlmLinearArgs& args, const AqlmWeight& weight, Context& context) {
  const FloatRows x(args.input);
  const Expander expander(weight);
  const int64_t padded = round_up(weight.columns, kLanes);
  const int64_t x_stride = padded + 16;  // Or the tokens would compete for the same cache sets.
  float* inputs = nullptr;
  OPKILN_TRY(context.scratch(inputs, x.rows * x_stride));
  for (int64_t t = 0; t < x.rows; ++t) x.load(t, 0, padded, inputs + t * x_stride);

  const auto add_strip = [&](int64_t first_row, float* sums) {
    alignas(64) float w[kDotRows][kDotDepth];
    for (int row = 0; row < kStripRows; row += kDotRows) {
      for (int64_t k = 0; k < padded; k += kDotDepth) {
        const int64_t depth = std::min<int64_t>(padded - k, kDotDepth);
        for (int r = 0; r < kDotRows; ++r) {
          expander.prefetch(first_row + row + r + kDotRows, k, depth);
          expander.expand(first_row + row + r, k, depth, w[r]);
        }
        for (int64_t t = 0; t < x.rows; t += kDotTokens) {
          cpu::visit_count<kDotTokens>(x.rows - t, [&](auto count) {
            add_dots<count()>(w, inputs + t * x_stride + k, x_stride, depth,
                              sums + t * kStripRows + row);
          });
        }
      }
    }
  };

  const int64_t row_bytes = int64_t{weight.groups} * weight.books * weight.code_bytes;
  // Lookups make a byte of codes worth several of a plain weight.
  const cpu::ShrinkingTasks tasks(ceil_div(weight.rows, kStripRows),
                                  4 * kStripRows * row_bytes * x.rows, context.threads());
  context.parallel_for(tasks.count(), [&](int64_t task, int /*worker*/) {
    const auto [begin, end] = tasks.range(task);
    for (int64_t first_row = begin * kStripRows; first_row < end * kStripRows;
         first_row += kStripRows) {
      float sums[kMostDotTokens * kStripRows];
      std::fill_n(sums, x.rows * kStripRows, 0.0F);
      if (x.rows == 1) {
        for (int64_t row = first_row; row < std::min<int64_t>(first_row + kStripRows, weight.rows);
             ++row) {
          sums[row - first_row] = expander.dot(static_cast<int>(row), inputs);
        }
      } else {
        add_strip(first_row, sums);
      }
      store_sums<kStripRows>(sums, x.rows, args.bias, FloatRows(args.output), 0, first_row);
    }
  });
  return Status::success();
}

class ForwardPanels final : public PanelSource {
 public:
  explicit ForwardPanels(const AqlmWeight& weight) : expander_(weight) {}

  void fill(int64_t first_output, int64_t first_input, int depth, float* panel) const override {
    constexpr int kDepth = 256;
    alignas(64) float rows[kLanes][kDepth];
    for (int column = 0; column < kPanelWidth; column += kLanes) {
      for (int first = 0; first < depth; first += kDepth) {
        const int64_t count = round_up(std::min(depth - first, kDepth), kLanes);
        for (int r = 0; r < kLanes; ++r) {
          const int64_t row = first_output + column + r;
          expander_.prefetch(row, first_input + first + kPanelDepth, count);
          expander_.expand(row, first_input + first, count, rows[r]);
        }
        for (int k = 0; k < count; k += kLanes) {
          U32 v[kLanes];
          OPKILN_UNROLL
          for (int r = 0; r < kLanes; ++r) v[r] = simd::load_as<U32>(rows[r] + k);
          transpose(v);
          float* target = panel + (first + k) * kPanelWidth + column;
          OPKILN_UNROLL
          for (int d = 0; d < kLanes; ++d)
            simd::store(target + d * kPanelWidth, bit_cast<F32>(v[d]));
        }
      }
    }
  }

 private:
  Expander expander_;
};

// The backward product runs down the weight's rows, so each of those is a row of the panel.
class BackwardPanels final : public PanelSource {
 public:
  explicit BackwardPanels(const AqlmWeight& weight) : expander_(weight) {}

  void fill(int64_t first_output, int64_t first_input, int depth, float* panel) const override {
    constexpr int kRowsAhead = 16;
    for (int d = 0; d < depth; ++d) {
      expander_.prefetch(first_input + d + kRowsAhead, first_output, kPanelWidth);
      expander_.expand(first_input + d, first_output, kPanelWidth, panel + d * kPanelWidth);
    }
  }

 private:
  Expander expander_;
};

}  // namespace

Status aqlm_linear(const AqlmLinearArgs& args, Context& context) {
  if (args.output.numel() == 0) return Status::success();
  const AqlmWeight weight(args);
  const int64_t tokens = args.input.rows();
  if (lookup_pays(weight, tokens)) return multiply_by_lookup(args, weight, context);
  if (suits_direct(weight, tokens)) return multiply_directly(args, weight, context);
  if (batch_lookup_pays(weight, tokens)) return multiply_by_batch_lookup(args, weight, context);
  read_codebooks_ahead(args, weight, context);
  if (tokens <= kMostDotTokens) return multiply_by_dots(args, weight, context);
  return panel_gemm(FloatRows(args.input), ForwardPanels(weight), args.bias, FloatRows(args.output),
                    context);
}

Status aqlm_backward(const AqlmBackwardArgs& args, Context& context) {
  const AqlmWeight weight(args);
  return panel_gemm(FloatRows(args.grad_output), BackwardPanels(weight), std::nullopt,
                    FloatRows(args.grad_input), context);
}

}  // namespace opkiln::ops::OPKILN_SIMD
