// Apart from the ops that use them, so that an app may link one op without the others.
#pragma once

#include "ops/linear/linear.h"

namespace opkiln::ops {

Status linear_on_metal(const LinearArgs& args, Context& context);
Status linear_backward_on_metal(const LinearBackwardArgs& args, Context& context);

}  // namespace opkiln::ops
