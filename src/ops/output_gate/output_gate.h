// Gated attention, whose projection puts a gate beside each head's query.
#pragma once

#include "opkiln/op.h"

namespace opkiln::ops {

struct SplitGatesArgs {
  TensorView projected;
  int64_t heads = 0;
  int64_t head_size = 0;
  TensorView qkv;
  TensorView gates;
};

struct SigmoidGateArgs {
  TensorView x;
  TensorView gates;
  TensorView y;
};

OPKILN_DECLARE_SIMD(Status sigmoid_gate(const SigmoidGateArgs& args, Context& context))

}  // namespace opkiln::ops
