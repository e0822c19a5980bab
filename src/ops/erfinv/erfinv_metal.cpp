#include "kernels/metal/arguments.h"
#include "ops/erfinv/erfinv.h"

OPKILN_METAL_SHADER(kShader, erfinv);

namespace opkiln::ops {
namespace {

constexpr double kWorkPerElement = 30;

Status forward(const ErfinvArgs& args, Context& context) {
  const int64_t count = args.x.numel();
  OPKILN_TRY(metal::expect_work(context, kWorkPerElement * count));
  return metal::launch(context, kShader, "erfinv_forward", metal::grid_of(count),
                       {args.x, args.result, metal::dtypes_of(args.x), count});
}

Status backward(const ErfinvArgs& args, Context& context) {
  const int64_t count = args.x.numel();
  OPKILN_TRY(metal::expect_work(context, kWorkPerElement * count));
  return metal::launch(context, kShader, "erfinv_backward", metal::grid_of(count),
                       {args.x, args.grad_y, args.result, metal::dtypes_of(args.x), count});
}

}  // namespace

OPKILN_METAL_KERNEL(erfinv, ErfinvArgs, forward)
OPKILN_METAL_KERNEL(_erfinv_backward, ErfinvArgs, backward)

}  // namespace opkiln::ops
