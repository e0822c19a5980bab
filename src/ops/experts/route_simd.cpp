// A logit is summed in one order whatever the batch, since its last bit can choose another expert.
#include <algorithm>

#include "kernels/cpu/blocking.h"
#include "kernels/cpu/float_rows.h"
#include "ops/experts/experts.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using simd::F32;
using simd::kLanes;

constexpr int kExperts = 4;
constexpr int kTokens = simd::kRegisters / 8;
constexpr int64_t kTaskProducts = 1 << 16;

// The logits of up to kExperts experts from `first` on. The rows of `x` are padded with zeros.
template <int Tokens, class T>
void multiply_tile(const float* x, const T* weight, int64_t count, int64_t width, int64_t first,
                   float* logits) {
  const T* rows[kExperts];
  for (int e = 0; e < kExperts; ++e) rows[e] = weight + std::min(first + e, count - 1) * width;
  const int64_t pitch = round_up(width, kLanes);
  F32 sums[Tokens][kExperts] = {};
  const auto add = [&](int64_t k, const auto& load) __attribute__((always_inline)) {
    OPKILN_UNROLL
    for (int e = 0; e < kExperts; ++e) {
      const F32 weights = load(rows[e] + k);
      OPKILN_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        sums[t][e] = simd::fma(weights, simd::load(x + t * pitch + k), sums[t][e]);
      }
    }
  };
  int64_t k = 0;
  for (; k + kLanes <= width; k += kLanes) {
    add(k, [&](const T* values) {
      if (Tokens == 1) cpu::OPKILN_SIMD::prefetch(values, kExperts * width * sizeof(T), 1);
      return simd::load(values);
    });
  }
  if (k < width) add(k, [&](const T* values) { return simd::load_first(values, width - k); });
  OPKILN_UNROLL
  for (int at = 0; at < Tokens * kExperts; ++at) {
    const int t = at / kExperts;
    const int e = at % kExperts;
    if (first + e < count) logits[t * count + first + e] = simd::reduce_sum(sums[t][e]);
  }
}

class Router {
 public:
  explicit Router(const RouteArgs& args) : args_(args) {}

  Status run(Context& context) const {
    const int64_t tokens = args_.x.size(0);
    const int64_t workspace = cpu::worker_pitch<float>(kTokens * (pitch_ + count_));
    float* workspaces = nullptr;
    OPKILN_TRY(context.scratch(workspaces, workspace * (tokens > kTokens ? context.threads() : 1)));
    if (tokens > kTokens) {
      context.parallel_for(ceil_div(tokens, kTokens), [&](int64_t block, int worker) {
        float* x = workspaces + worker * workspace;
        with_logits(block * kTokens, x, [&](const auto& multiply) { multiply(0, count_); });
      });
    } else if (tokens > 0) {
      // Reading the weights sets the pace, so the threads share those.
      const int64_t grain = round_up(kTaskProducts / (pitch_ + 1) + 1, kExperts);
      with_logits(0, workspaces,
                  [&](const auto& multiply) { context.parallel_ranges(count_, grain, multiply); });
    }
    return Status::success();
  }

 private:
  // Routes up to kTokens tokens. `share` calls its argument on ranges that cover the experts.
  template <class Share>
  void with_logits(int64_t first_token, float* x, const Share& share) const {
    const int64_t tokens = std::min<int64_t>(kTokens, args_.x.size(0) - first_token);
    float* const logits = x + kTokens * pitch_;
    for (int64_t t = 0; t < tokens; ++t) {
      cpu::OPKILN_SIMD::FloatRows(args_.x).load(first_token + t, 0, pitch_, x + t * pitch_);
    }
    share([&](int64_t begin, int64_t end) { multiply(x, tokens, begin, end, logits); });
    for (int64_t t = 0; t < tokens; ++t)
      choose_experts(args_, first_token + t, logits + t * count_);
  }

  void multiply(const float* x, int64_t tokens, int64_t begin, int64_t end, float* logits) const {
    visit_float(args_.weight.dtype, [&](auto zero) {
      const auto* weight = args_.weight.as<decltype(zero)>();
      for (int64_t first = begin; first < end; first += kExperts) {
        if (tokens == kTokens) {
          multiply_tile<kTokens>(x, weight, count_, width_, first, logits);
          continue;
        }
        for (int64_t t = 0; t < tokens; ++t) {
          multiply_tile<1>(x + t * pitch_, weight, count_, width_, first, logits + t * count_);
        }
      }
    });
  }

  const RouteArgs& args_;
  const int64_t count_ = args_.weight.size(0);
  const int64_t width_ = args_.weight.size(1);
  const int64_t pitch_ = round_up(width_, kLanes);
};

}  // namespace

Status route(const RouteArgs& args, Context& context) { return Router(args).run(context); }

}  // namespace opkiln::ops::OPKILN_SIMD
