#pragma once

#include "opkiln/op.h"

namespace opkiln::ops {

enum class GateActivation : int32_t { kSilu, kGeluTanh };

// Both activations are x * sigmoid(x * (linear + cubic * x * x)).
struct SigmoidSlope {
  float linear;
  float cubic;

  explicit SigmoidSlope(GateActivation activation)
      : linear(activation == GateActivation::kSilu ? 1.0F : 1.59576912F),
        cubic(activation == GateActivation::kSilu ? 0.0F : 0.0713548163F) {}

#if defined(__CUDACC__)
  __device__ float activate(float x) const {
    return __fdividef(x, 1 + expf(-x * fmaf(x * cubic, x, linear)));
  }
#endif
};

struct SwigluArgs {
  TensorView gate_and_up;
  GateActivation activation = GateActivation::kSilu;
  TensorView y;
};

Status swiglu_reference(const SwigluArgs& args, Context& context);
Status swiglu_cuda(const SwigluArgs& args, Context& context);
OPKILN_DECLARE_SIMD(Status swiglu(const SwigluArgs& args, Context& context))

}  // namespace opkiln::ops
