#include "kernels/metal/arguments.h"
#include "ops/causal_conv/causal_conv.h"

OPKILN_METAL_SHADER(kShader, causal_conv);

namespace opkiln::ops {
namespace {

constexpr double kWorkPerElement = 15;

Status causal_conv(const CausalConvArgs& args, Context& context) {
  const int64_t count = args.y.numel();
  OPKILN_TRY(metal::expect_work(context, kWorkPerElement * count));
  return metal::launch(
      context, kShader, "causal_conv", metal::grid_of(count),
      {args.x, args.position, args.history, args.weight, args.bias, args.y,
       metal::dtypes_of(args.x, args.bias), metal::listed_runs(args.position), args.history.size(0),
       args.weight.size(0), args.x.size(1), args.y.size(1), args.form == ConvForm::kGated, count});
}

}  // namespace

OPKILN_METAL_KERNEL(_causal_conv, CausalConvArgs, causal_conv)

}  // namespace opkiln::ops
