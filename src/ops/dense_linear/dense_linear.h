#pragma once

#include <optional>

#include "opkiln/op.h"

namespace opkiln::ops {

struct DenseLinearArgs {
  TensorView x;
  TensorView weight;
  std::optional<TensorView> bias;
  TensorView y;
};

OPKILN_DECLARE_SIMD(Status dense_linear(const DenseLinearArgs& args, Context& context))

}  // namespace opkiln::ops
