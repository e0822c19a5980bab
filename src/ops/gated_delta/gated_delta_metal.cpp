#include <algorithm>

#include "kernels/metal/arguments.h"
#include "ops/gated_delta/gated_delta.h"

OPKILN_METAL_SHADER(kShader, gated_delta);

namespace opkiln::ops {
namespace {

static_assert(kMaxDeltaHeadSize == 256, "gated_delta.metal has its own copy");

constexpr double kWorkPerState = 4;  // For each token and element.

Status gated_delta(const GatedDeltaArgs& args, Context& context) {
  OPKILN_TRY(metal::expect_work(context, kWorkPerState * args.y.numel() * args.state.size(2)));
  const int64_t tokens = args.y.size(0);
  const int64_t slots = args.state.size(0);
  const int64_t listed = metal::listed_runs(args.position);
  const metal::Int2 heads(args.state.size(1), args.key_heads);
  const metal::Int2 sizes(args.state.size(2), args.state.size(3));
  const metal::Grid by_token = {{heads.x, tokens}, {tiles::kLanes}};
  const metal::Grid by_run = {{sizes.y / 16, heads.x, std::max<int64_t>(listed, 1)},
                              {int64_t{4} * tiles::kLanes}};
  TensorView factors;
  TensorView outputs;
  OPKILN_TRY(metal::scratch(context, factors, DType::kFloat32, 4 * tokens * heads.x));
  OPKILN_TRY(metal::scratch(context, outputs, DType::kFloat32, args.y.numel()));
  if (args.y.numel() == 0) return Status::success();
  OPKILN_TRY(metal::launch(
      context, kShader, "delta_factors", by_token,
      {args.qkv, args.beta_and_dt, args.decay_rates, args.dt_bias, factors, args.y.dtype, heads,
       sizes, metal::Int2(args.beta_and_dt.size(1), args.beta_start), kLengthEps}));
  OPKILN_TRY(metal::launch(context, kShader, "delta_recurrence", by_run,
                           {args.qkv, factors, args.position, args.state, outputs, args.y.dtype,
                            heads, sizes, listed, slots, tokens}));
  return metal::launch(
      context, kShader, "delta_gate", by_token,
      {outputs, args.gate, args.position, args.norm, args.y, args.y.dtype, heads, sizes, listed,
       slots, tokens, metal::Int2(args.gate.size(1), args.gate_start), args.eps});
}

}  // namespace

OPKILN_METAL_KERNEL(_gated_delta, GatedDeltaArgs, gated_delta)

}  // namespace opkiln::ops
