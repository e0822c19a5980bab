#include <algorithm>
#include <cinttypes>

#include "ops/experts/experts.h"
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

}  // namespace

OPKILN_OP(_expert_linear, ExpertLinearArgs) {
  using Args = ExpertLinearArgs;
  op.doc("linear, by each token's own experts. Their weights are the rows of one packed weight.");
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
  quant::declare_packed_weight(op);
  op.output(&Args::y, "y", "[T, top_k, out_features / expert_count]", dtype_of("x"),
            "The products.");
  op.check(check_expert_linear);
  op.kernel(Device::kCpu, expert_linear_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(expert_linear));
}

}  // namespace opkiln::ops
