#include "kernels/metal/arguments.h"
#include "ops/layer_norm/layer_norm.h"

OPKILN_METAL_SHADER(kShader, layer_norm);

namespace opkiln::ops {
namespace {

constexpr double kWorkPerElement = 4;

Status layer_norm(const LayerNormArgs& args, Context& context) {
  OPKILN_TRY(metal::expect_work(context, kWorkPerElement * args.x.numel()));
  if (args.x.numel() == 0) return Status::success();
  return metal::launch(
      context, kShader, "layer_norm", {{args.x.rows()}, {tiles::kRowThreads}},
      {args.x, args.residual, args.weight, args.bias, args.normed, args.sum,
       metal::dtypes_of(args.x, args.residual, args.weight, args.bias), args.x.size(-1), args.eps});
}

}  // namespace

OPKILN_METAL_KERNEL(_layer_norm, LayerNormArgs, layer_norm)

}  // namespace opkiln::ops
