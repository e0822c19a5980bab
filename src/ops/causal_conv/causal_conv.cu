// A thread takes a few channels through a piece of a run, with the window in registers. Only a
// run's first piece reads the history, so that one also writes it.
#include "kernels/cuda/features.cuh"
#include "kernels/cuda/vectors.cuh"
#include "ops/causal_conv/causal_conv.h"
#include "ops/run_search.cuh"

namespace opkiln::ops {
namespace {

using namespace opkiln::cuda;

constexpr int kThreads = 128;
constexpr int kPieceTokens = 16;
constexpr int kWide = 4;
constexpr int kUsualTaps = 4;
constexpr int64_t kMostChannels = int64_t{65535} * kThreads;
static_assert(kPieceTokens >= kMaxTaps);

struct Convolution {
  RunSearch runs;
  const void* x;
  float* history;
  const float* weight;
  const float* bias;
  void* y;
  int channels;
  int taps;
};

// A filter shorter than Taps takes the window's last places. The grid is [piece][channels].
template <class T, int Count, int Taps, bool IsGated>
__global__ void __launch_bounds__(kThreads) causal_conv_kernel(const Convolution conv) {
  using Values = Vector<T, Count>;
  using Floats = Vector<float, Count>;
  constexpr int kParts = IsGated ? 3 : 1;
  constexpr int kInFlight = IsGated || Count == 1 ? 4 : 8;  // Tokens.
  const int64_t vectors = conv.channels / Count;
  const int64_t at = int64_t{blockIdx.y} * kThreads + threadIdx.x;
  const int unused = Taps - conv.taps;
  const auto* filter = reinterpret_cast<const Floats*>(conv.weight) + at;
  for (int tap = 0; tap < conv.taps && at < vectors && blockIdx.x == 0; ++tap) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(filter + tap * vectors));
  }
  await_earlier_kernels();
  const PlacedRun run = conv.runs.run_of_piece(blockIdx.x, {kPieceTokens, 1});
  if (run.tokens == 0 || at >= vectors) return;
  const int begin = (blockIdx.x - run.first_piece) * kPieceTokens;
  const int end = min(begin + kPieceTokens, run.tokens);
  const auto* x = static_cast<const Values*>(conv.x) + run.first_row * kParts * vectors + at;
  auto* y = static_cast<Values*>(conv.y) + run.first_row * vectors + at;
  if (run.slot < 0) {
    for (int token = begin; token < end; ++token) y[token * vectors] = {};
    return;
  }

  struct Token {
    Values parts[kParts];
  };
  const auto load = [&](int token) {
    Token loaded;
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      loaded.parts[part] = x[(token * kParts + part) * vectors];
    return loaded;
  };
  const auto input_of = [](const Token& token) {
    Floats input;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      input[i] = token.parts[0][i];
      if constexpr (IsGated) input[i] *= token.parts[2][i];
    }
    return input;
  };
  // Its index is a token's, from 1 - taps to -1.
  auto* history =
      reinterpret_cast<Floats*>(conv.history) + (run.slot + 1) * (conv.taps - 1) * vectors + at;
  Floats window[Taps] = {};
  Floats weights[Taps] = {};
#pragma unroll
  for (int tap = 0; tap < Taps; ++tap) {
    if (tap >= unused) weights[tap] = filter[(tap - unused) * vectors];
  }
  const Floats bias =
      conv.bias == nullptr ? Floats{} : reinterpret_cast<const Floats*>(conv.bias)[at];
  if (begin > 0) {
#pragma unroll
    for (int tap = 1; tap < Taps; ++tap) window[tap] = input_of(load(begin + tap - Taps));
  } else if (!run.is_fresh) {
#pragma unroll
    for (int tap = 1; tap < Taps; ++tap) {
      if (tap > unused) window[tap] = history[(tap - Taps) * vectors];
    }
  }

#pragma unroll 1
  for (int first = begin; first < end; first += kInFlight) {
    Token tokens[kInFlight];
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) tokens[step] = load(min(first + step, end - 1));
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      if (first + step >= end) break;
#pragma unroll
      for (int tap = 1; tap < Taps; ++tap) window[tap - 1] = window[tap];
      window[Taps - 1] = input_of(tokens[step]);
      Values results;
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        float sum = bias[i];
#pragma unroll
        for (int tap = 0; tap < Taps; ++tap) {
          if (tap >= unused) sum = fmaf(window[tap][i], weights[tap][i], sum);
        }
        results[i] = T(IsGated ? sum * tokens[step].parts[kParts / 2][i]
                               : __fdividef(sum, 1 + __expf(-sum)));
      }
      y[(first + step) * vectors] = results;
    }
  }

  if (begin > 0) return;
#pragma unroll
  for (int tap = 1; tap < Taps; ++tap) {
    if (end < run.tokens) window[tap] = input_of(load(run.tokens + tap - Taps));
    if (tap > unused) history[(tap - Taps) * vectors] = window[tap];
  }
}

template <class T, bool IsGated>
auto* kernel_for(bool is_usual) {
  return is_usual ? causal_conv_kernel<T, kWide, kUsualTaps, IsGated>
                  : causal_conv_kernel<T, 1, kMaxTaps, IsGated>;
}

Status causal_conv_cuda(const CausalConvArgs& args, Context& context) {
  OPKILN_TRY(RunSearch::check(args.y.size(0)));
  OPKILN_REQUIRE(args.y.size(1) <= kMostChannels,
                 "on CUDA, weight may have at most %" PRId64 " columns", kMostChannels);
  const Convolution conv{{args.position, args.y.size(0), args.history.size(0)},
                         args.x.data,
                         args.history.as<float>(),
                         args.weight.as<float>(),
                         args.bias ? args.bias->as<float>() : nullptr,
                         args.y.data,
                         static_cast<int>(args.y.size(1)),
                         static_cast<int>(args.weight.size(0))};
  const bool is_usual = conv.taps <= kUsualTaps && conv.channels % kWide == 0 &&
                        are_aligned(conv.x, conv.history, conv.weight, conv.bias, conv.y);
  auto* kernel = visit_float(args.y.dtype, [&](auto zero) {
    using T = decltype(zero);
    return args.form == ConvForm::kGated ? kernel_for<T, true>(is_usual)
                                         : kernel_for<T, false>(is_usual);
  });
  const dim3 blocks(conv.runs.most_pieces({kPieceTokens, 1}),
                    ceil_div(conv.channels, kThreads * (is_usual ? kWide : 1)));
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  return queue.launch({blocks, kThreads}, kernel, conv);
}

}  // namespace

OPKILN_KERNELS(_causal_conv, CausalConvArgs) { op.kernel(Device::kCuda, causal_conv_cuda); }

}  // namespace opkiln::ops
