#pragma once

#include "ops/experts/experts.h"
#include "ops/swiglu/swiglu.h"

namespace opkiln::ops {

// A CPU runs _expert_linear_gate and _expert_linear_mix as the ops that they stand for.
struct SeparateExpertKernels {
  Status (*expert_linear)(const ExpertLinearArgs&, Context&);
  Status (*swiglu)(const SwigluArgs&, Context&);
  Status (*clamped_swiglu)(const ClampedSwigluArgs&, Context&);
  Status (*mix_experts)(const MixExpertsArgs&, Context&);

  Status run(const ExpertLinearGateArgs& args, Context& context) const;
  Status run(const ExpertLinearMixArgs& args, Context& context) const;

 private:
  // What _expert_linear would give, in scratch.
  Status find_products(ExpertLinearArgs args, TensorView& products, Context& context) const;
};

OPKILN_DECLARE_SIMD(Status expert_linear_gate(const ExpertLinearGateArgs& args, Context& context))
OPKILN_DECLARE_SIMD(Status expert_linear_mix(const ExpertLinearMixArgs& args, Context& context))

}  // namespace opkiln::ops
