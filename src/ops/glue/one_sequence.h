#pragma once

#include "opkiln/op.h"

namespace opkiln::ops {

struct OneSequenceArgs {
  TensorView tokens;
  TensorView flat;
  TensorView last;
};

}  // namespace opkiln::ops
