// The routing stays on the GPU, and no grid depends on it, so the host never waits.
#include <cinttypes>

#include "kernels/metal/matmul.h"
#include "ops/experts/experts.h"
#include "quant/metal/packed_weight.h"

OPKILN_METAL_SHADER(kProducts, expert_linear);
OPKILN_METAL_SHADER(kMixing, mixing);

namespace opkiln::ops {
namespace {

constexpr double kWorkPerGate = 10;

Status route_on_gpu(const RouteArgs& args, Context& context) {
  const int64_t tokens = args.x.size(0);
  const int64_t count = args.weight.size(0);
  OPKILN_TRY(metal::expect_work(context, static_cast<double>(args.x.numel()) * count));
  TensorView logits;
  OPKILN_TRY(metal::scratch(context, logits, DType::kFloat32, tokens * count));
  OPKILN_TRY(
      metal::launch(context, kMixing, "router_logits", {{tokens, count}, {tiles::kLanes}},
                    {args.x, args.weight, args.bias, logits,
                     metal::dtypes_of(args.x, args.weight, args.bias), count, args.x.size(1)}));
  return metal::launch(context, kMixing, "choose_experts", {{tokens}, {tiles::kLanes}},
                       {logits, args.experts, args.shares, count, args.top_k, args.scoring,
                        args.expert_scales, metal::dtypes_of(args.expert_scales)});
}

// Gives each pair a row of its own, if it is to be rounded or reordered.
Status prepare_inputs(const ExpertLinearArgs& args, TensorView& x, metal::Int2& layout,
                      Context& context) {
  const bool rounds = args.activations == quant::Activations::kInt8PerToken;
  quant::PackedWeightArgs ordered = args;
  if (args.permutations) ordered.permutation = args.permutations;
  if (args.x.numel() == 0 || !(rounds || ordered.permutation)) return Status::success();
  const int64_t pairs = args.experts.numel();
  OPKILN_TRY(metal::scratch(context, x, DType::kFloat32, pairs * args.in_features));
  OPKILN_TRY(quant::with_metal_arguments(ordered, [&](const auto&... weight) {
    return metal::launch(context, kProducts, "prepare_pair", {{pairs}, {tiles::kRowThreads}},
                         {args.x, x, metal::dtypes_of(args.x), args.experts, layout, rounds,
                          args.permutations.has_value(), weight...});
  }));
  layout.y = 1;
  return Status::success();
}

Status expert_linear_on_gpu(const ExpertLinearArgs& args, Context& context) {
  metal::Product product{args.x, args.bias, args.y};
  OPKILN_TRY(metal::expect_work(context, product.work()));
  if (args.y.numel() == 0) return Status::success();
  const int64_t pairs = args.experts.numel();
  OPKILN_REQUIRE(pairs <= INT32_MAX, "experts must have under 2^31 elements, got %" PRId64, pairs);
  metal::Int2 layout(args.expert_count, args.x.rank == 2 ? args.experts.size(1) : 1);
  OPKILN_TRY(prepare_inputs(args, product.x, layout, context));
  const auto multiply = [&](const char* function, const metal::Grid& grid, const auto&... more) {
    return quant::with_metal_arguments(args, [&](const auto&... weight) {
      return product.launch(context, kProducts, function, grid, args.experts, layout, weight...,
                            more...);
    });
  };
  if (pairs <= metal::Product::kMostVectors * args.expert_count) {
    return multiply(quant::vector_function(args),
                    product.vector_grid(quant::vector_simdgroups(args)));
  }

  const int64_t groups = args.expert_count + 1;  // The last is of the bad indices.
  TensorView sorted;
  TensorView ends;
  OPKILN_TRY(metal::scratch(context, sorted, DType::kInt32, pairs));
  OPKILN_TRY(metal::scratch(context, ends, DType::kInt32, groups));
  OPKILN_TRY(metal::launch(context, kProducts, "group_pairs", {{groups}, {tiles::kLanes}},
                           {args.experts, sorted, ends, metal::Int2(args.expert_count, pairs)}));
  metal::Grid grid = product.matrix_grid();
  grid.groups.x = groups;
  return multiply("expert_matrix", grid, sorted, ends);
}

Status clamped_swiglu_on_gpu(const ClampedSwigluArgs& args, Context& context) {
  const int64_t count = args.y.numel();
  OPKILN_TRY(metal::expect_work(context, kWorkPerGate * count));
  return metal::launch(
      context, kMixing, "clamped_swiglu", metal::grid_of(count),
      {args.pairs, args.y, metal::dtypes_of(args.y), count, args.slope, args.limit});
}

Status mix_experts_on_gpu(const MixExpertsArgs& args, Context& context) {
  OPKILN_TRY(metal::expect_work(context, static_cast<double>(args.outputs.numel())));
  const int64_t count = args.y.numel();
  return metal::launch(context, kMixing, "mix_experts", metal::grid_of(count),
                       {args.outputs, args.shares, args.shared, args.shared_share, args.y,
                        metal::dtypes_of(args.outputs, args.shared, args.shared_share),
                        args.outputs.size(1), args.y.size(1), count});
}

}  // namespace

OPKILN_METAL_KERNEL(_route, RouteArgs, route_on_gpu)
OPKILN_METAL_KERNEL(_expert_linear, ExpertLinearArgs, expert_linear_on_gpu)
OPKILN_METAL_KERNEL(_clamped_swiglu, ClampedSwigluArgs, clamped_swiglu_on_gpu)
OPKILN_METAL_KERNEL(_mix_experts, MixExpertsArgs, mix_experts_on_gpu)

}  // namespace opkiln::ops
