#include "ops/linear/linear.h"

#include "quant/matmul.h"

namespace opkiln::ops::OPKILN_SIMD {

Status linear(const LinearArgs& args, Context& context) {
  return quant::OPKILN_SIMD::matmul(args.x, quant::PackedWeight(args), args.bias, args.activations,
                                    args.y, context);
}

Status linear_backward(const LinearBackwardArgs& args, Context& context) {
  return quant::OPKILN_SIMD::matmul_backward(args.grad_y, quant::PackedWeight(args), args.grad_x,
                                             context);
}

}  // namespace opkiln::ops::OPKILN_SIMD
