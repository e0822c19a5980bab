#include "ops/causal_conv/causal_conv.h"

#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "ops/runs.h"

namespace opkiln::ops {
namespace {

Status check_causal_conv(const CausalConvArgs& args, Context& /*context*/) {
  const int64_t taps = args.weight.size(0);
  const int64_t columns = args.weight.size(1) * (args.form == ConvForm::kGated ? 3 : 1);
  OPKILN_REQUIRE(taps >= 2 && taps <= kMaxTaps, "weight must have 2 to %d rows, got %" PRId64,
                 kMaxTaps, taps);
  OPKILN_REQUIRE(args.x.size(1) >= columns,
                 "x must have at least %" PRId64 " columns, got %" PRId64, columns, args.x.size(1));
  return check_runs(args.position, args.x.size(0), args.history.size(0));
}

void convolve_channel(const CausalConvArgs& args, const Run& run, int64_t first_row,
                      int64_t channel) {
  const int64_t last = args.weight.size(0) - 1;
  const int64_t width = args.weight.size(1);
  const bool is_gated = args.form == ConvForm::kGated;
  float* history = args.history.as<float>() + run.slot * last * width + channel;
  float window[kMaxTaps] = {};
  for (int64_t tap = 0; tap < last && run.position > 0; ++tap) window[tap] = history[tap * width];
  for (int64_t row = first_row; row < first_row + run.tokens; ++row) {
    const auto input = [&](int part) {
      return load_float(args.x.data, args.x.dtype, row * args.x.size(1) + part * width + channel);
    };
    window[last] = is_gated ? input(0) * input(2) : input(0);
    double sum = args.bias ? args.bias->as<float>()[channel] : 0;
    for (int64_t tap = 0; tap <= last; ++tap) {
      sum += double{window[tap]} * args.weight.as<float>()[tap * width + channel];
    }
    const double y = is_gated ? sum * input(1) : sum / (1 + std::exp(-sum));
    store_float(args.y.data, args.y.dtype, row * width + channel, static_cast<float>(y));
    std::copy_n(window + 1, last, window);
  }
  for (int64_t tap = 0; tap < last; ++tap) history[tap * width] = window[tap];
}

Status causal_conv_reference(const CausalConvArgs& args, Context& context) {
  context.parallel_ranges(args.weight.size(1), 256, [&](int64_t begin, int64_t end) {
    int64_t row = 0;
    for (const Run& run : Runs(args.position, args.y.size(0))) {
      for (int64_t channel = begin; channel < end && run.tokens > 0; ++channel) {
        convolve_channel(args, run, row, channel);
      }
      row += run.tokens;
    }
  });
  return Status::success();
}

}  // namespace

OPKILN_OP(_causal_conv, CausalConvArgs) {
  using Args = CausalConvArgs;
  op.doc("A depthwise convolution over each sequence's last few tokens, which it remembers.");
  op.input(&Args::x, "x", "[T, W]", kFloats,
           "Its first C columns, or if it is gated, B, C and x: 3 C.");
  op.input(&Args::position, "position", "[...]", DType::kInt64, kRunsDoc);
  op.mutated(&Args::history, "history", "[S, K - 1, C]", DType::kFloat32,
             "Each slot's latest inputs, the oldest first. A run at position 0 starts from zeros.");
  op.input(&Args::weight, "weight", "[K, C]", DType::kFloat32, "The last row is the token's own.");
  op.input(&Args::bias, "bias", "[C]", DType::kFloat32, "Added to each sum.");
  op.choice(&Args::form, "form", "silu|gated", "silu(conv(x)), or C * conv(B * x).");
  op.output(&Args::y, "y", "[T, C]", dtype_of("x"), "The results.");
  op.check(check_causal_conv);
  op.kernel(Device::kCpu, causal_conv_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(causal_conv));
}

}  // namespace opkiln::ops
