#include "ops/causal_conv/causal_conv.h"

#include <algorithm>

#include "kernels/cpu/float_rows.h"
#include "opkiln/simd/exp.h"
#include "ops/runs.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using cpu::OPKILN_SIMD::FloatRows;
using simd::F32;
using simd::kLanes;

// A task's block. Only a run's first block reads the history, so that one may also write it.
constexpr int64_t kBlockTokens = 64;
constexpr int64_t kBlockChannels = 512;
static_assert(kBlockTokens >= kMaxTaps);

// Some tokens of a run.
struct Piece {
  Run run;
  int64_t first_row;  // The run's.
  int64_t begin;      // Tokens count from the run's start.
};

class Block {
 public:
  Block(const CausalConvArgs& args, const Piece& piece, int64_t channel)
      : args_(args),
        piece_(piece),
        x_(args.x),
        history_(args.history),
        taps_(args.weight.size(0)),
        channel_(channel),
        count_(std::min(kBlockChannels, history_.columns - channel)),
        padded_(round_up(count_, kLanes)) {
    for (int64_t tap = 0; tap < taps_; ++tap) {
      FloatRows(args.weight).load(tap, channel, padded_, weights_[tap]);
    }
    std::fill_n(bias_, padded_, 0.0F);
    if (args.bias) FloatRows(*args.bias).load(0, channel, padded_, bias_);
  }

  void compute() {
    const int64_t tokens = piece_.run.tokens;
    const int64_t end = std::min(piece_.begin + kBlockTokens, tokens);
    for (int64_t token = piece_.begin + 1 - taps_; token < end; ++token) {
      load_input(token);
      if (token >= piece_.begin) convolve(token);
    }
    if (piece_.begin > 0) return;
    for (int64_t tap = 0; tap < taps_ - 1; ++tap) {
      const int64_t token = tokens + 1 - taps_ + tap;
      if (end < tokens) load_input(token);
      history_.store(piece_.run.slot * (taps_ - 1) + tap, channel_, count_, input(token));
    }
  }

 private:
  bool is_gated() const { return args_.form == ConvForm::kGated; }
  float* input(int64_t token) { return window_[(token + kMaxTaps) % kMaxTaps]; }

  void load_input(int64_t token) {
    float* values = input(token);
    if (token >= 0) {
      x_.load(piece_.first_row + token, channel_, padded_, values);
      if (is_gated()) multiply_by_part(2, token, values);
    } else if (piece_.run.position > 0) {
      history_.load((piece_.run.slot + 1) * (taps_ - 1) + token, channel_, padded_, values);
    } else {
      std::fill_n(values, padded_, 0.0F);
    }
  }

  void multiply_by_part(int part, int64_t token, float* values) const {
    alignas(64) float factors[kBlockChannels];
    x_.load(piece_.first_row + token, part * history_.columns + channel_, padded_, factors);
    for (int64_t at = 0; at < padded_; at += kLanes) {
      simd::store(values + at, simd::load(values + at) * simd::load(factors + at));
    }
  }

  void convolve(int64_t token) {
    const float* inputs[kMaxTaps];
    for (int64_t tap = 0; tap < taps_; ++tap) inputs[tap] = input(token + 1 - taps_ + tap);
    alignas(64) float sums[kBlockChannels];
    const int64_t taps = taps_;
    const bool activates = !is_gated();
    // Each row lies in another page, where the hardware's prefetcher starts anew. A burst of
    // prefetches would stall as loads do, so they are spread over the arithmetic.
    const int64_t size = size_of(x_.dtype);
    const int64_t row = piece_.first_row + std::min(token + 2, piece_.run.tokens - 1);
    const char* next_x = args_.x.as<char>() + (row * x_.columns + channel_) * size;
    const char* next_y = args_.y.as<char>() + (row * history_.columns + channel_) * size;
    const int64_t part = history_.columns * size;
    for (int64_t at = 0, end = padded_; at < end; at += kLanes) {
      if (at % 16 == 0) {
        cpu::OPKILN_SIMD::prefetch_for_write(next_y + at * size);
        for (int index = 0; index < (activates ? 1 : 3); ++index) {
          __builtin_prefetch(next_x + index * part + at * size, 0, 2);
        }
      }
      F32 sum = simd::load(bias_ + at);
      for (int64_t tap = 0; tap < taps; ++tap) {
        sum = simd::fma(simd::load(inputs[tap] + at), simd::load(weights_[tap] + at), sum);
      }
      simd::store(sums + at, activates ? sum / (1.0F + simd::exp(-sum)) : sum);
    }
    if (is_gated()) multiply_by_part(1, token, sums);
    FloatRows(args_.y).store(piece_.first_row + token, channel_, count_, sums);
  }

  alignas(64) float window_[kMaxTaps][kBlockChannels];  // A ring of the latest inputs.
  alignas(64) float weights_[kMaxTaps][kBlockChannels];
  alignas(64) float bias_[kBlockChannels];
  const CausalConvArgs& args_;
  Piece piece_;
  FloatRows x_;
  FloatRows history_;
  int64_t taps_;
  int64_t channel_;
  int64_t count_;
  int64_t padded_;
};

}  // namespace

Status causal_conv(const CausalConvArgs& args, Context& context) {
  const Runs runs(args.position, args.x.size(0));
  Piece* pieces = nullptr;
  OPKILN_TRY(context.scratch(pieces, runs.size() + args.x.size(0) / kBlockTokens));
  int64_t count = 0;
  int64_t row = 0;
  for (const Run& run : runs) {
    for (int64_t begin = 0; begin < run.tokens; begin += kBlockTokens) {
      pieces[count++] = {run, row, begin};
    }
    row += run.tokens;
  }
  const int64_t blocks = ceil_div(args.weight.size(1), kBlockChannels);
  context.parallel_for(count * blocks, [&](int64_t task, int /*worker*/) {
    Block(args, pieces[task / blocks], task % blocks * kBlockChannels).compute();
  });
  return Status::success();
}

}  // namespace opkiln::ops::OPKILN_SIMD
