// A table's levels as bytes, which is what an integer dot product takes.
#pragma once

#include <cstdint>

#include "opkiln/packed_weight.h"

namespace opkiln::quant {

// Level i is about unit * steps[i].
struct ByteLevels {
  int8_t steps[kLevels];
  float unit;
  bool is_exact;  // To within float32's rounding, as FP4's and IQ4's are and NF4's are not.

  explicit ByteLevels(const float* levels);
};

}  // namespace opkiln::quant
