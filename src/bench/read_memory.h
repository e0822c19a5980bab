#pragma once

#include "opkiln/op.h"

namespace opkiln::bench {

struct ReadArgs {
  TensorView words;
  int64_t streams = 1;
  int64_t burst_lines = 1;
  int64_t bytes_ahead = 0;
  TensorView sums;
};

OPKILN_DECLARE_SIMD(Status read_memory(const ReadArgs& args, Context& context))

}  // namespace opkiln::bench
