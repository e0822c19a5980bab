#include "ops/fused_linear/fused_linear.h"
#include "quant/matmul.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

constexpr SeparateKernels kSeparate{rms_norm, quant::OPKILN_SIMD::matmul, swiglu};

}  // namespace

Status fused_linear(const FusedLinearArgs& args, Context& context) {
  return kSeparate.run(args, context);
}

Status norm_fused_linear(const NormFusedLinearArgs& args, Context& context) {
  return kSeparate.run(args, context);
}

}  // namespace opkiln::ops::OPKILN_SIMD
