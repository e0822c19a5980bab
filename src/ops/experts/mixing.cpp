#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "ops/experts/experts.h"

namespace opkiln::ops {
namespace {

Status check_clamped_swiglu(const ClampedSwigluArgs& args, Context& /*context*/) {
  OPKILN_REQUIRE(args.pairs.size(-1) % 2 == 0,
                 "pairs must have an even number of columns, got %" PRId64, args.pairs.size(-1));
  OPKILN_REQUIRE(args.limit >= 0, "limit must be at least 0, got %g", args.limit);
  return Status::success();
}

Status check_mix_experts(const MixExpertsArgs& args, Context& /*context*/) {
  OPKILN_REQUIRE(args.shared || !args.shared_share, "shared_share is given, but shared is not");
  return Status::success();
}

}  // namespace

Status clamped_swiglu_reference(const ClampedSwigluArgs& args, Context& context) {
  context.parallel_ranges(args.y.numel(), 4096, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      const double gate =
          std::min<double>(load_float(args.pairs.data, args.y.dtype, 2 * at), args.limit);
      const double up = std::clamp<double>(load_float(args.pairs.data, args.y.dtype, 2 * at + 1),
                                           -args.limit, args.limit);
      store_float(args.y.data, args.y.dtype, at,
                  static_cast<float>(gate / (1 + std::exp(-args.slope * gate)) * (up + 1)));
    }
  });
  return Status::success();
}

Status mix_experts_reference(const MixExpertsArgs& args, Context& context) {
  const int64_t top_k = args.outputs.size(1);
  const int64_t width = args.outputs.size(2);
  const DType dtype = args.y.dtype;
  context.parallel_ranges(args.y.numel(), 4096, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      const int64_t token = at / width;
      double sum = args.shared ? load_float(args.shared->data, dtype, at) : 0;
      if (args.shared_share) sum *= args.shared_share->as<float>()[token];
      for (int64_t pair = token * top_k; pair < (token + 1) * top_k; ++pair) {
        const double share = args.shares.as<float>()[pair];
        sum += share * load_float(args.outputs.data, dtype, pair * width + at % width);
      }
      store_float(args.y.data, dtype, at, static_cast<float>(sum));
    }
  });
  return Status::success();
}

OPKILN_OP(_clamped_swiglu, ClampedSwigluArgs) {
  op.doc("gpt-oss's gate: gate * sigmoid(slope * gate) * (up + 1), of clamped values.");
  op.input(&ClampedSwigluArgs::pairs, "pairs", "[..., W]", kFloats, "Each gate, then its up.");
  op.scalar(&ClampedSwigluArgs::slope, "slope", "Of the sigmoid.");
  op.scalar(&ClampedSwigluArgs::limit, "limit", "The greatest gate, and magnitude of an up.");
  op.output(&ClampedSwigluArgs::y, "y", "[..., W / 2]", dtype_of("pairs"), "The products.");
  op.check(check_clamped_swiglu);
  op.kernel(Device::kCpu, clamped_swiglu_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(clamped_swiglu));
}

OPKILN_OP(_mix_experts, MixExpertsArgs) {
  op.doc("Adds up the outputs of each token's experts, each times its share.");
  op.input(&MixExpertsArgs::outputs, "outputs", "[T, top_k, N]", kFloats, "The experts' outputs.");
  op.input(&MixExpertsArgs::shares, "shares", "[T, top_k]", DType::kFloat32, "The router's.");
  op.input(&MixExpertsArgs::shared, "shared", "[T, N]", dtype_of("outputs"),
           "The output of an expert that every token has.")
      .defaults_to("None");
  op.input(&MixExpertsArgs::shared_share, "shared_share", "[T, 1]", DType::kFloat32,
           "Its share, if not one.")
      .defaults_to("None");
  op.output(&MixExpertsArgs::y, "y", "[T, N]", dtype_of("outputs"), "The sums.");
  op.check(check_mix_experts);
  op.kernel(Device::kCpu, mix_experts_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(mix_experts));
}

}  // namespace opkiln::ops
