// What _graph/folding.py makes of a product and its neighbours. Only CUDA gains from them; a CPU
// runs the ops that they stand for.
#include "ops/fused_linear/fused_linear.h"

#include <cinttypes>

#include "quant/matmul.h"

namespace opkiln::ops {

Status SeparateKernels::run(const FusedLinearArgs& args, Context& context) const {
  return project(args.x, args, context);
}

Status SeparateKernels::run(const NormFusedLinearArgs& args, Context& context) const {
  OPKILN_TRY(
      rms_norm({args.x, args.residual, args.gains, args.eps, args.normed, args.sum}, context));
  return project(args.normed, args, context);
}

Status SeparateKernels::project(const TensorView& x, const FusedLinearArgs& args,
                                Context& context) const {
  const quant::PackedWeight weight(args);
  if (args.gated == 0) return matmul(x, weight, args.bias, args.activations, args.y, context);

  TensorView gate_and_up = args.y;
  gate_and_up.sizes[args.y.rank - 1] *= 2;
  for (int dim = 0; dim + 1 < args.y.rank; ++dim) gate_and_up.strides[dim] *= 2;
  char* memory = nullptr;
  OPKILN_TRY(context.scratch(memory, gate_and_up.numel() * size_of(args.y.dtype)));
  gate_and_up.data = memory;
  OPKILN_TRY(matmul(x, weight, args.bias, args.activations, gate_and_up, context));
  return swiglu({gate_and_up, args.activation, args.y}, context);
}

namespace {

template <class Args>
Status reference(const Args& args, Context& context) {
  return SeparateKernels{rms_norm_reference, quant::matmul_reference, swiglu_reference}.run(
      args, context);
}

template <class Args>
Status check(const Args& args, Context& context) {
  OPKILN_REQUIRE(args.gated == 0 || args.out_features % 2 == 0,
                 "out_features must be even if gated, got %" PRId64, args.out_features);
  return quant::check_packed_weight(args, context);
}

template <class Args>
void declare_product(Op<Args>& op) {
  op.scalar(&Args::gated, "gated", "1 if the weight's rows are gates, then ups.").range(0, 1);
  op.choice(&Args::activation, "activation", "silu|gelu_tanh", "Applied to any gates.");
  op.input(&Args::next_codes, "next_codes", "[R, C, B, 16]", DType::kInt32,
           "Those of the next product, which a GPU may prefetch. They change no result.");
  op.input(&Args::bias, "bias", "[out_features]", kFloats, "As for linear.");
  op.choice(&Args::activations, "activations", quant::kActivationNames, "As for linear.");
  quant::declare_packed_weight(op);
  op.output(&Args::y, "y", "[..., out_features / (1 + gated)]", dtype_of("x"),
            "The products, or activation(gate) * up.");
  op.check(check<Args>);
  op.kernel(Device::kCpu, reference<Args>);
}

}  // namespace

OPKILN_OP(_fused_linear, FusedLinearArgs) {
  op.doc(
      "linear, then _swiglu if gated. The weight is a constant: a GPU may read it before the "
      "kernels ahead have ended.");
  op.input(&FusedLinearArgs::x, "x", "[..., in_features]", kFloats, "The activations.");
  declare_product(op);
  op.kernel(OPKILN_SIMD_VERSIONS(fused_linear));
}

OPKILN_OP(_norm_fused_linear, NormFusedLinearArgs) {
  using Args = NormFusedLinearArgs;
  op.doc("_rms_norm, then _fused_linear. The gains are constants too.");
  op.input(&Args::x, "x", "[..., in_features]", kFloats, "A block's result.");
  op.input(&Args::residual, "residual", "[..., in_features]", dtype_of("x"), "The stream so far.");
  op.input(&Args::gains, "gains", "[in_features]", kFloats, "The norm's weight.");
  op.scalar(&Args::eps, "eps", "Added to the mean square.");
  declare_product(op);
  op.output(&Args::normed, "normed", "[..., in_features]", dtype_of("x"), "The sum, normalized.");
  op.output(&Args::sum, "sum", "[..., in_features]", dtype_of("x"), "x + residual.");
  op.kernel(OPKILN_SIMD_VERSIONS(norm_fused_linear));
}

}  // namespace opkiln::ops
