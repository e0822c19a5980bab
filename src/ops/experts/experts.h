// A mixture of experts: route, multiply by expert, gate, multiply by expert, mix. The routing stays
// in tensors, and no shape depends on it.
#pragma once

#include <optional>

#include "opkiln/op.h"
#include "quant/matmul.h"

namespace opkiln::ops {

enum class Scoring : int32_t { kSoftmax, kSoftmaxOfChosen, kSigmoid };

struct RouteArgs {
  TensorView x;
  TensorView weight;
  std::optional<TensorView> bias;
  int64_t top_k = 0;
  Scoring scoring = Scoring::kSoftmax;
  std::optional<TensorView> expert_scales;
  TensorView experts;
  TensorView shares;
};

struct ExpertLinearArgs : quant::PackedWeightArgs {
  TensorView x;
  TensorView experts;
  int64_t expert_count = 0;
  std::optional<TensorView> bias;
  std::optional<TensorView> permutations;
  quant::Activations activations = quant::Activations::kFloat;
  TensorView y;
};

struct ClampedSwigluArgs {
  TensorView pairs;
  double slope = 0;
  double limit = 0;
  TensorView y;
};

struct MixExpertsArgs {
  TensorView outputs;
  TensorView shares;
  std::optional<TensorView> shared;
  std::optional<TensorView> shared_share;
  TensorView y;
};

// The two products of a mixture, each with the op that follows it. That saves a GPU two launches.
enum class ExpertGate : int32_t { kSilu, kGeluTanh, kClamped };

struct ExpertLinearGateArgs : ExpertLinearArgs {
  ExpertGate gate = ExpertGate::kSilu;
  double slope = 0;
  double limit = 0;
};

struct ExpertLinearMixArgs : ExpertLinearArgs {
  TensorView shares;
  std::optional<TensorView> shared;
  std::optional<TensorView> shared_share;
};

Status clamped_swiglu_reference(const ClampedSwigluArgs& args, Context& context);
Status mix_experts_reference(const MixExpertsArgs& args, Context& context);

// Adds the bias to a token's logits, and writes its experts and their shares.
void choose_experts(const RouteArgs& args, int64_t token, float* logits);

using Matmul = decltype(quant::matmul_reference);

// Groups the tokens by expert, and has each worker call `matmul` for its share of the groups.
Status multiply_by_expert(const ExpertLinearArgs& args, Matmul* matmul, Context& context);

OPKILN_DECLARE_SIMD(Status route(const RouteArgs& args, Context& context))
OPKILN_DECLARE_SIMD(Status expert_linear(const ExpertLinearArgs& args, Context& context))
OPKILN_DECLARE_SIMD(Status clamped_swiglu(const ClampedSwigluArgs& args, Context& context))
OPKILN_DECLARE_SIMD(Status mix_experts(const MixExpertsArgs& args, Context& context))

}  // namespace opkiln::ops
