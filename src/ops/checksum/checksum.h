#pragma once

#include "opkiln/op.h"

namespace opkiln::ops {

struct ChecksumArgs {
  TensorView words;
  int64_t streams = 1;
  int64_t turn_lines = 1;
  int64_t bytes_ahead = 0;
  TensorView sums;
};

OPKILN_DECLARE_SIMD(Status checksum(const ChecksumArgs& args, Context& context))

}  // namespace opkiln::ops
