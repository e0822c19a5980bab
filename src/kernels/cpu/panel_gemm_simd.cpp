#include "kernels/cpu/panel_gemm.h"

#include <algorithm>

#include "kernels/cpu/amx_gemm.h"
#include "kernels/cpu/blocking.h"

namespace opkiln::cpu::OPKILN_SIMD {
namespace {

using simd::F32;
using simd::kLanes;

constexpr int kVectors = kPanelWidth / kLanes;
// Six tokens' sums, one row of the panel and a broadcast fill the registers of every level.
constexpr int kTokens = 6;
constexpr int kMostTokensPerTask = 384;
// One more cache line, or the tokens' rows would compete for the same sets.
constexpr int64_t kTokenStride = kPanelDepth + 16;

template <int Tokens>
void multiply(const float* panel, const float* x, int depth, float* sums) {
  F32 partial[Tokens][kVectors] = {};
  for (int d = 0; d < depth; ++d, panel += kPanelWidth) {
    prefetch(x + kTokens * (kTokenStride + d), 0, 1);
    F32 weights[kVectors];
    OPKILN_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = simd::load(panel + v * kLanes);
    OPKILN_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const F32 value = simd::splat(x[t * kTokenStride + d]);
      OPKILN_UNROLL
      for (int v = 0; v < kVectors; ++v)
        partial[t][v] = simd::fma(weights[v], value, partial[t][v]);
    }
  }
  OPKILN_UNROLL
  for (int t = 0; t < Tokens; ++t) {
    OPKILN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* sum = sums + t * kPanelWidth + v * kLanes;
      simd::store(sum, simd::load(sum) + partial[t][v]);
    }
  }
}

}  // namespace

Status panel_gemm(const FloatRows& x, const PanelSource& weights,
                  const std::optional<TensorView>& bias, const FloatRows& y, Context& context) {
  if (y.rows == 0 || y.columns == 0) return Status::success();
  if (context.isa() == Isa::kAmx && x.dtype == DType::kBFloat16 && x.columns > 0) {
    return amx_gemm(x, weights, bias, y, context, amx_kernel());
  }
  const int64_t chunks = ceil_div(x.columns, kPanelDepth);
  const int64_t strips = ceil_div(y.columns, kPanelWidth);
  const int64_t block =
      tokens_per_task(x.rows, kMostTokensPerTask, kTokens, strips, context.threads());
  const int64_t tasks = ceil_div(x.rows, block) * strips;
  const auto depth_of = [&](int64_t chunk) {
    return static_cast<int>(std::min<int64_t>(x.columns - chunk * kPanelDepth, kPanelDepth));
  };

  // Laid out [chunk][token][depth], so that a task reads each chunk as one stream.
  float* inputs = nullptr;
  float* workspaces = nullptr;
  const int64_t workspace = (kPanelDepth + block) * kPanelWidth;
  OPKILN_TRY(context.scratch(inputs, (chunks * x.rows + 2 * kTokens) * kTokenStride));
  OPKILN_TRY(context.scratch(workspaces, workspace * std::min<int64_t>(context.threads(), tasks)));
  const auto input = [&](int64_t chunk, int64_t token) {
    return inputs + (chunk * x.rows + token) * kTokenStride;
  };
  context.parallel_ranges(x.rows, 32768 / (x.columns + 1), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        x.load(token, chunk * kPanelDepth, depth_of(chunk), input(chunk, token));
      }
    }
  });

  context.parallel_for(tasks, [&](int64_t task, int worker) {
    const int64_t first_token = task / strips * block;
    const int64_t first_output = task % strips * kPanelWidth;
    const int64_t tokens = std::min(block, x.rows - first_token);
    float* panel = workspaces + worker * workspace;
    float* sums = panel + kPanelDepth * kPanelWidth;
    std::fill_n(sums, tokens * kPanelWidth, 0.0F);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      weights.fill(first_output, chunk * kPanelDepth, depth_of(chunk), panel);
      // The results go out as they are made, so their lines arrive during the arithmetic.
      const bool is_last = chunk + 1 == chunks;
      for (int64_t token = 0; token < tokens; token += kTokens) {
        const int64_t rows = std::min<int64_t>(kTokens, tokens - token);
        for (int64_t row = 0; is_last && row < rows; ++row) {
          for (int column = 0; column < kPanelWidth; column += 16) {
            y.prefetch_for_store(first_token + token + row, first_output + column);
          }
        }
        visit_count<kTokens>(tokens - token, [&](auto count) {
          multiply<count()>(panel, input(chunk, first_token + token), depth_of(chunk),
                            sums + token * kPanelWidth);
        });
        if (!is_last) continue;
        store_sums<kPanelWidth>(sums + token * kPanelWidth, rows, bias, y, first_token + token,
                                first_output);
      }
    }
    if (chunks == 0) store_sums<kPanelWidth>(sums, tokens, bias, y, first_token, first_output);
  });
  return Status::success();
}

}  // namespace opkiln::cpu::OPKILN_SIMD
