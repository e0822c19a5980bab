// See ops/scalar_math.h for the rules that let every device compile this.
#pragma once

#include "ops/scalar_math.h"

namespace opkiln {
namespace ops {

struct Pyramid {
  int count;
  int first;  // Levels.
  int last;
  float canonical_scale;
  float canonical_level;

  // Which of the features a box reads, by equation 1 of the FPN paper, or -1 for none.
  OPKILN_HOST_DEVICE int index_of(float width, float height) const {
    if (count == 1) return 0;
    const float side = sqrt(width * height);
    const float level = floor(canonical_level + log2(side / canonical_scale) + 1e-6F);
    if (isnan(level)) return -1;
    const float clamped =
        smaller(larger(level, static_cast<float>(first)), static_cast<float>(last));
    const int index = static_cast<int>(clamped) - first;
    return index >= 0 && index < count ? index : -1;
  }
};

}  // namespace ops
}  // namespace opkiln
