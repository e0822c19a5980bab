#pragma once

#include <cmath>
#include <cstdint>

#include "opkiln/op.h"

namespace opkiln::ops {

struct RotaryAnglesArgs {
  TensorView tokens;
  TensorView position;
  TensorView frequencies;
  double gain = 1;
  TensorView angles;
};

// Sets the cosine and sine of pair `index % pairs` of token `index / pairs`.
OPKILN_HOST_DEVICE inline void write_angle(int64_t index, int64_t pairs, int64_t position,
                                           const float* frequencies, float gain, float* angles) {
  const int64_t token = index / pairs;
  // The product is rounded to float, as transformers rounds it.
  const float angle =
      (static_cast<float>(position) + static_cast<float>(token)) * frequencies[index % pairs];
  angles[index + token * pairs] = cosf(angle) * gain;
  angles[index + (token + 1) * pairs] = sinf(angle) * gain;
}

}  // namespace opkiln::ops
