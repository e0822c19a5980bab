#pragma once

#include "opkiln/metal.h"

namespace opkiln::ops {

// Sorts distinct, unsigned 64-bit keys on Metal. It may swap `keys` with `spare`, of the same size.
Status sort_keys(Context& context, TensorView& keys, TensorView& spare);

}  // namespace opkiln::ops
