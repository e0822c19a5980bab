#include "kernels/metal/arguments.h"
#include "ops/rms_norm/rms_norm.h"

OPKILN_METAL_SHADER(kShader, rms_norm);

namespace opkiln::ops {
namespace {

constexpr double kWorkPerElement = 3;

Status rms_norm(const RmsNormArgs& args, Context& context) {
  OPKILN_TRY(metal::expect_work(context, kWorkPerElement * args.x.numel()));
  if (args.x.numel() == 0) return Status::success();
  return metal::launch(
      context, kShader, "rms_norm", {{args.x.rows()}, {tiles::kRowThreads}},
      {args.x, args.residual, args.weight, args.normed, args.sum,
       metal::dtypes_of(args.x, args.residual, args.weight), args.x.size(-1), args.eps});
}

}  // namespace

OPKILN_METAL_KERNEL(_rms_norm, RmsNormArgs, rms_norm)

}  // namespace opkiln::ops
