#pragma once

#include <optional>

#include "ops/linear/linear.h"
#include "ops/rms_norm/rms_norm.h"
#include "ops/swiglu/swiglu.h"

namespace opkiln::ops {

struct FusedLinearArgs : LinearArgs {
  int64_t gated = 0;
  GateActivation activation = GateActivation::kSilu;
  std::optional<TensorView> next_codes;
};

struct NormFusedLinearArgs : FusedLinearArgs {
  std::optional<TensorView> residual;
  TensorView gains;
  double eps = 0;
  TensorView normed;
  TensorView sum;
};

// The ops that these stand for, as one device's kernels. Run in turn, they give the same bits.
struct SeparateKernels {
  Status (*rms_norm)(const RmsNormArgs&, Context&);
  Status (*matmul)(const TensorView& x, const quant::PackedWeight&,
                   const std::optional<TensorView>& bias, quant::Activations, const TensorView& y,
                   Context&);
  Status (*swiglu)(const SwigluArgs&, Context&);

  Status run(const FusedLinearArgs& args, Context& context) const;
  Status run(const NormFusedLinearArgs& args, Context& context) const;

 private:
  Status project(const TensorView& x, const FusedLinearArgs& args, Context& context) const;
};

OPKILN_DECLARE_SIMD(Status fused_linear(const FusedLinearArgs& args, Context& context))
OPKILN_DECLARE_SIMD(Status norm_fused_linear(const NormFusedLinearArgs& args, Context& context))

}  // namespace opkiln::ops
