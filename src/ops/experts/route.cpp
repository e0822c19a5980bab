#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "ops/experts/experts.h"

namespace opkiln::ops {
namespace {

Status check_route(const RouteArgs& args, Context& /*context*/) {
  OPKILN_REQUIRE(args.top_k <= args.weight.size(0),
                 "top_k must be at most the %" PRId64 " experts, got %" PRId64, args.weight.size(0),
                 args.top_k);
  return Status::success();
}

Status route_reference(const RouteArgs& args, Context& context) {
  const int64_t count = args.weight.size(0);
  const int64_t width = args.weight.size(1);
  float* workspaces = nullptr;
  OPKILN_TRY(context.scratch(workspaces, count * context.threads()));
  context.parallel_for(args.x.size(0), [&](int64_t token, int worker) {
    float* logits = workspaces + worker * count;
    for (int64_t expert = 0; expert < count; ++expert) {
      double sum = 0;
      for (int64_t k = 0; k < width; ++k) {
        const double weight = load_float(args.weight.data, args.weight.dtype, expert * width + k);
        sum += weight * load_float(args.x.data, args.x.dtype, token * width + k);
      }
      logits[expert] = static_cast<float>(sum);
    }
    choose_experts(args, token, logits);
  });
  return Status::success();
}

// An insertion sort, which gives distinct experts even if the logits are NaN.
void find_greatest(const float* logits, int64_t count, int64_t wanted, int64_t* chosen) {
  for (int64_t expert = 0; expert < count; ++expert) {
    int64_t place = std::min(expert, wanted);
    for (; place > 0 && logits[expert] > logits[chosen[place - 1]]; --place) {
      if (place < wanted) chosen[place] = chosen[place - 1];
    }
    if (place < wanted) chosen[place] = expert;
  }
}

void find_shares(const RouteArgs& args, const float* logits, const int64_t* chosen, float* shares) {
  if (args.scoring == Scoring::kSigmoid) {
    for (int64_t j = 0; j < args.top_k; ++j) shares[j] = 1 / (1 + std::exp(-logits[chosen[j]]));
    return;
  }
  const float peak = logits[chosen[0]];
  for (int64_t j = 0; j < args.top_k; ++j) shares[j] = std::exp(logits[chosen[j]] - peak);
  double total = 0;
  if (args.scoring == Scoring::kSoftmax) {
    const int64_t count = args.weight.size(0);
    for (int64_t expert = 0; expert < count; ++expert) total += std::exp(logits[expert] - peak);
  } else {
    for (int64_t j = 0; j < args.top_k; ++j) total += shares[j];
  }
  for (int64_t j = 0; j < args.top_k; ++j) shares[j] = static_cast<float>(shares[j] / total);
}

}  // namespace

void choose_experts(const RouteArgs& args, int64_t token, float* logits) {
  const int64_t count = args.weight.size(0);
  for (int64_t expert = 0; args.bias && expert < count; ++expert) {
    logits[expert] += load_float(args.bias->data, args.bias->dtype, expert);
  }
  int64_t* const chosen = args.experts.as<int64_t>() + token * args.top_k;
  float* const shares = args.shares.as<float>() + token * args.top_k;
  find_greatest(logits, count, args.top_k, chosen);
  find_shares(args, logits, chosen, shares);
  for (int64_t j = 0; args.expert_scales && j < args.top_k; ++j) {
    shares[j] *= args.expert_scales->as<float>()[chosen[j]];
  }
}

OPKILN_OP(_route, RouteArgs) {
  op.doc("Chooses each token's experts: those with the greatest logits, x w^T + bias.");
  op.input(&RouteArgs::x, "x", "[T, K]", kFloats, "The activations.");
  op.input(&RouteArgs::weight, "weight", "[E, K]", kFloats, "A row for each expert.");
  op.input(&RouteArgs::bias, "bias", "[E]", kFloats, "Added to each token's logits.");
  op.scalar(&RouteArgs::top_k, "top_k", "Experts for each token.").range(1, 1 << 20);
  op.choice(&RouteArgs::scoring, "scoring", "softmax|softmax_of_chosen|sigmoid",
            "How logits become shares. With 'softmax_of_chosen' a token's add up to one.");
  op.input(&RouteArgs::expert_scales, "expert_scales", "[E]", DType::kFloat32,
           "Each multiplies its expert's share, after the scoring.")
      .defaults_to("None");
  op.output(&RouteArgs::experts, "experts", "[T, top_k]", DType::kInt64,
            "The best first. Of two equals, the lower index wins.");
  op.output(&RouteArgs::shares, "shares", "[T, top_k]", DType::kFloat32,
            "What each one's output is multiplied by.");
  op.check(check_route);
  op.kernel(Device::kCpu, route_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(route));
}

}  // namespace opkiln::ops
