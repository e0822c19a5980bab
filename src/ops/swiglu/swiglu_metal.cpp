#include "kernels/metal/arguments.h"
#include "ops/swiglu/swiglu.h"

OPKILN_METAL_SHADER(kShader, swiglu);

namespace opkiln::ops {
namespace {

constexpr double kWorkPerElement = 10;

Status swiglu(const SwigluArgs& args, Context& context) {
  const int64_t count = args.y.numel();
  OPKILN_TRY(metal::expect_work(context, kWorkPerElement * count));
  const SigmoidSlope slope(args.activation);
  return metal::launch(context, kShader, "swiglu", metal::grid_of(count),
                       {args.gate_and_up, args.y, metal::dtypes_of(args.y), args.y.size(-1), count,
                        slope.linear, slope.cubic});
}

}  // namespace

OPKILN_METAL_KERNEL(_swiglu, SwigluArgs, swiglu)

}  // namespace opkiln::ops
