// A thread takes a few channels through a piece of a run, with the window in registers. Only a
// run's first piece reads the history, so that one also writes it.
#include "kernels/cuda/features.cuh"
#include "kernels/cuda/floats.cuh"
#include "kernels/cuda/vectors.cuh"
#include "ops/causal_conv/causal_conv.h"
#include "ops/runs.cuh"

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
  DeviceRuns runs;
  int64_t slots;
  const void* x;
  int64_t x_pitch;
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
  const FoundRun run = conv.runs.find_any(blockIdx.x, conv.slots, [](int tokens) {
    return (tokens + kPieceTokens - 1) / kPieceTokens;
  });
  if (run.tokens == 0 || at >= vectors) return;
  const int begin = run.offset * kPieceTokens;
  const int end = min(begin + kPieceTokens, run.tokens);
  const int64_t pitch = conv.x_pitch / Count;
  const auto* x = static_cast<const Values*>(conv.x) + run.first_token * pitch + at;
  auto* y = static_cast<Values*>(conv.y) + run.first_token * vectors + at;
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
      loaded.parts[part] = x[token * pitch + part * vectors];
    return loaded;
  };
  const auto input_of = [](const Token& token) {
    Floats input;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      input[i] = token.parts[0][i];
      if constexpr (IsGated) input[i] *= float{token.parts[2][i]};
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
  const auto load_window = [&](int next) {
#pragma unroll
    for (int tap = 1; tap < Taps; ++tap) window[tap] = input_of(load(next + tap - Taps));
  };
  if (begin > 0) {
    load_window(begin);
  } else if (run.position > 0) {
#pragma unroll
    for (int tap = 1; tap < Taps; ++tap) {
      if (tap > unused) window[tap] = history[(tap - Taps) * vectors];
    }
  }

  const auto convolve = [&](const Token& token) {
#pragma unroll
    for (int tap = 1; tap < Taps; ++tap) window[tap - 1] = window[tap];
    window[Taps - 1] = input_of(token);
    Values results;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      float sum = bias[i];
#pragma unroll
      for (int tap = 0; tap < Taps; ++tap) {
        if (tap >= unused) sum = fmaf(window[tap][i], weights[tap][i], sum);
      }
      results[i] = T(sum * (IsGated ? float{token.parts[kParts / 2][i]} : sigmoid(sum)));
    }
    return results;
  };
  int first = begin;
#pragma unroll 1
  for (; first + kInFlight <= end; first += kInFlight) {
    Token tokens[kInFlight];
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) tokens[step] = load(first + step);
#pragma unroll
    for (int step = 0; step < kInFlight; ++step)
      y[(first + step) * vectors] = convolve(tokens[step]);
  }
#pragma unroll 1
  for (; first < end; ++first) y[first * vectors] = convolve(load(first));

  if (begin > 0) return;
  if (end < run.tokens) load_window(run.tokens);
#pragma unroll
  for (int tap = 1; tap < Taps; ++tap) {
    if (tap > unused) history[(tap - Taps) * vectors] = window[tap];
  }
}

template <class T, bool IsGated>
auto* kernel_for(bool is_usual) {
  return is_usual ? causal_conv_kernel<T, kWide, kUsualTaps, IsGated>
                  : causal_conv_kernel<T, 1, kMaxTaps, IsGated>;
}

Status causal_conv_cuda(const CausalConvArgs& args, Context& context) {
  OPKILN_REQUIRE(args.y.size(1) <= kMostChannels,
                 "on CUDA, weight may have at most %" PRId64 " columns", kMostChannels);
  const Convolution conv{{args.position, args.y.size(0)},
                         args.history.size(0),
                         args.x.data,
                         args.x.size(1),
                         args.history.as<float>(),
                         args.weight.as<float>(),
                         args.bias ? args.bias->as<float>() : nullptr,
                         args.y.data,
                         static_cast<int>(args.y.size(1)),
                         static_cast<int>(args.weight.size(0))};
  const bool is_usual = conv.taps <= kUsualTaps && (conv.channels | conv.x_pitch) % kWide == 0 &&
                        are_aligned(conv.x, conv.history, conv.weight, conv.bias, conv.y);
  auto* kernel = visit_native(args.y.dtype, [&](auto zero) {
    using T = decltype(zero);
    return args.form == ConvForm::kGated ? kernel_for<T, true>(is_usual)
                                         : kernel_for<T, false>(is_usual);
  });
  const int64_t runs = std::min<int64_t>(conv.runs.size() + 1, args.y.size(0));
  const dim3 blocks(runs + (args.y.size(0) - runs) / kPieceTokens,
                    ceil_div(conv.channels, kThreads * (is_usual ? kWide : 1)));
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  return queue.launch({blocks, kThreads}, kernel, conv);
}

}  // namespace

OPKILN_KERNELS(_causal_conv, CausalConvArgs) { op.kernel(Device::kCuda, causal_conv_cuda); }

}  // namespace opkiln::ops
