#include <algorithm>
#include <cinttypes>

#include "ops/experts/experts.h"
#include "ops/experts/separate.h"
#include "ops/indices.h"

namespace opkiln::ops {
namespace {

Status check_expert_linear(const ExpertLinearArgs& args, Context& context) {
  OPKILN_TRY(quant::check_packed_weight(args, context));
  OPKILN_REQUIRE(args.out_features % (args.expert_count * quant::kTileRows) == 0,
                 "out_features must be a multiple of 16 for each of %" PRId64
                 " experts, got %" PRId64,
                 args.expert_count, args.out_features);
  const TensorView& x = args.x;
  OPKILN_REQUIRE((x.rank == 2 || (x.rank == 3 && x.size(1) == args.experts.size(1))) &&
                     x.size(0) == args.experts.size(0),
                 "x must be [T, in_features] or [T, top_k, in_features], where experts is [%" PRId64
                 ", %" PRId64 "]",
                 args.experts.size(0), args.experts.size(1));
  OPKILN_REQUIRE(!(args.permutations && args.permutation),
                 "permutations is given, so permutation must be None");
  return check_indices("experts", args.experts, args.expert_count);
}

Status expert_linear_reference(const ExpertLinearArgs& args, Context& context) {
  return multiply_by_expert(args, quant::matmul_reference, context);
}

Status check_gate(const ExpertLinearGateArgs& args, Context& context) {
  OPKILN_REQUIRE(args.limit >= 0, "limit must be at least 0, got %g", args.limit);
  return check_expert_linear(args, context);
}

Status check_mix(const ExpertLinearMixArgs& args, Context& context) {
  OPKILN_REQUIRE(args.shared || !args.shared_share, "shared_share is given, but shared is not");
  return check_expert_linear(args, context);
}

template <class Args>
Status folded_reference(const Args& args, Context& context) {
  return SeparateExpertKernels{expert_linear_reference, swiglu_reference, clamped_swiglu_reference,
                               mix_experts_reference}
      .run(args, context);
}

template <class Args>
void declare_product(Op<Args>& op) {
  op.input(&Args::x, "x", "[..., in_features]", kFloats,
           "A row for each token, or for each of its experts.")
      .autocast();
  op.input(&Args::experts, "experts", "[T, top_k]", DType::kInt64, "Each token's experts.");
  op.scalar(&Args::expert_count, "expert_count", "Each has as many rows, a multiple of 16.")
      .range(1, 1 << 20);
  op.input(&Args::bias, "bias", "[expert_count, out_features / expert_count]", kFloats,
           "One for each row of the weight.");
  op.input(&Args::permutations, "permutations", "[expert_count, in_features]", DType::kInt32,
           "Each expert's own permutation.");
  op.choice(&Args::activations, "activations", quant::kActivationNames, "As for linear.");
}

}  // namespace

Status SeparateExpertKernels::find_products(ExpertLinearArgs args, TensorView& products,
                                            Context& context) const {
  TensorView& y = args.y;
  y.rank = 3;
  y.sizes[1] = args.experts.size(1);
  y.sizes[2] = y.strides[1] = args.out_features / args.expert_count;
  y.strides[0] = y.sizes[1] * y.sizes[2];
  y.strides[2] = 1;
  char* data = nullptr;
  OPKILN_TRY(context.scratch(data, y.numel() * size_of(y.dtype)));
  y.data = data;
  products = y;
  return expert_linear(args, context);
}

Status SeparateExpertKernels::run(const ExpertLinearGateArgs& args, Context& context) const {
  TensorView products;
  OPKILN_TRY(find_products(args, products, context));
  if (args.gate == ExpertGate::kClamped) {
    return clamped_swiglu({products, args.slope, args.limit, args.y}, context);
  }
  return swiglu({products, static_cast<GateActivation>(args.gate), args.y}, context);
}

Status SeparateExpertKernels::run(const ExpertLinearMixArgs& args, Context& context) const {
  TensorView products;
  OPKILN_TRY(find_products(args, products, context));
  return mix_experts({products, args.shares, args.shared, args.shared_share, args.y}, context);
}

OPKILN_OP(_expert_linear, ExpertLinearArgs) {
  op.doc("linear, by each token's own experts. Their weights are the rows of one packed weight.");
  declare_product(op);
  quant::declare_packed_weight(op);
  op.output(&ExpertLinearArgs::y, "y", "[T, top_k, out_features / expert_count]", dtype_of("x"),
            "The products.");
  op.check(check_expert_linear);
  op.kernel(Device::kCpu, expert_linear_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(expert_linear));
}

OPKILN_OP(_expert_linear_gate, ExpertLinearGateArgs) {
  using Args = ExpertLinearGateArgs;
  op.doc("_expert_linear, then _swiglu or _clamped_swiglu.");
  declare_product(op);
  op.choice(&Args::gate, "gate", "silu|gelu_tanh|clamped",
            "_swiglu's activation, or the other op.");
  op.scalar(&Args::slope, "slope", "Of a clamped gate.");
  op.scalar(&Args::limit, "limit", "Of a clamped gate.");
  quant::declare_packed_weight(op);
  op.output(&Args::y, "y", "[T, top_k, out_features / expert_count / 2]", dtype_of("x"),
            "The gated products.");
  op.check(check_gate);
  op.kernel(Device::kCpu, folded_reference<Args>);
  op.kernel(OPKILN_SIMD_VERSIONS(expert_linear_gate));
}

OPKILN_OP(_expert_linear_mix, ExpertLinearMixArgs) {
  using Args = ExpertLinearMixArgs;
  op.doc("_expert_linear, then _mix_experts.");
  declare_product(op);
  op.input(&Args::shares, "shares", "[T, top_k]", DType::kFloat32, "The router's.");
  op.input(&Args::shared, "shared", "[T, out_features / expert_count]", dtype_of("x"),
           "The output of an expert that every token has.");
  op.input(&Args::shared_share, "shared_share", "[T, 1]", DType::kFloat32,
           "Its share, if not one.");
  quant::declare_packed_weight(op);
  op.output(&Args::y, "y", "[T, out_features / expert_count]", dtype_of("x"), "The sums.");
  op.check(check_mix);
  op.kernel(Device::kCpu, folded_reference<Args>);
  op.kernel(OPKILN_SIMD_VERSIONS(expert_linear_mix));
}

}  // namespace opkiln::ops
