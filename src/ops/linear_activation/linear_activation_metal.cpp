#include "kernels/metal/arguments.h"
#include "ops/linear/product_metal.h"
#include "ops/linear_activation/linear_activation.h"

OPKILN_METAL_SHADER(kShader, linear_activation);

namespace opkiln::ops {
namespace {

Status linear_activation(const LinearActivationArgs& args, Context& context) {
  OPKILN_TRY(linear_on_metal(args, context));
  return metal::launch(context, kShader, "activate_in_place", metal::grid_of(args.y.numel()),
                       {args.y, metal::dtypes_of(args.y), args.function, args.y.numel()});
}

}  // namespace

OPKILN_METAL_KERNEL(_linear_activation, LinearActivationArgs, linear_activation)

}  // namespace opkiln::ops
