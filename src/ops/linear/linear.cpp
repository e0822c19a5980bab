#include "ops/linear/linear.h"

#include "quant/matmul.h"

namespace opkiln::ops {
namespace {

Status linear_reference(const LinearArgs& args, Context& context) {
  return quant::matmul_reference(args.x, quant::PackedWeight(args), args.bias, args.activations,
                                 args.y, context);
}

Status linear_backward_reference(const LinearBackwardArgs& args, Context& context) {
  return quant::matmul_backward_reference(args.grad_y, quant::PackedWeight(args), args.grad_x,
                                          context);
}

}  // namespace

OPKILN_OP(linear, LinearArgs) {
  op.doc("Multiplies activations by a packed weight of 1 to 8 bits: y = x w^T + bias.");
  op.input(&LinearArgs::x, "x", "[..., in_features]", kFloats, "The activations.")
      .autocast()
      .batchable();
  op.input(&LinearArgs::bias, "bias", "[out_features]", kFloats, "Added to each token's result.")
      .added_to("y");
  op.choice(&LinearArgs::activations, "activations", quant::kActivationNames,
            "'float' never rounds x. 'int8' lets a kernel round it to 8 bits, with a scale for "
            "each 32 values, and any levels too. 'int8_per_token' rounds x as torchao does.");
  quant::declare_packed_weight(op);
  op.output(&LinearArgs::y, "y", "[..., out_features]", dtype_of("x"), "The products.");
  op.backward("_linear_backward");
  op.kernel(Device::kCpu, linear_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(linear));
}

OPKILN_OP(_linear_backward, LinearBackwardArgs) {
  op.doc("The gradient of linear's input, grad_y w. Any rounding of x passes it straight through.");
  op.input(&LinearBackwardArgs::grad_y, "grad_y", "[..., out_features]", kFloats,
           "The gradient of the products.")
      .batchable();
  quant::declare_packed_weight(op);
  op.output(&LinearBackwardArgs::grad_x, "grad_x", "[..., in_features]", dtype_of("grad_y"),
            "The gradient of the activations.");
  op.kernel(Device::kCpu, linear_backward_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(linear_backward));
}

}  // namespace opkiln::ops
