#include "opkiln/metal.h"
#include "ops/linear/product_metal.h"

namespace opkiln::ops {

OPKILN_METAL_KERNEL(linear, LinearArgs, linear_on_metal)
OPKILN_METAL_KERNEL(_linear_backward, LinearBackwardArgs, linear_backward_on_metal)

}  // namespace opkiln::ops
