#pragma once

#include "ops/key_sort/key_sort.h"

namespace opkiln::ops {

// The scratch of bilinear.metal.h's lists.
struct PointScratch {
  Status reserve(Context& context, int64_t points) {
    OPKILN_TRY(metal::scratch(context, keys, DType::kInt64, points));
    OPKILN_TRY(metal::scratch(context, spare, DType::kInt64, points));
    return metal::scratch(context, shares, DType::kFloat32, 4 * points);
  }

  Status sort(Context& context) { return sort_keys(context, keys, spare); }

  TensorView keys;
  TensorView spare;
  TensorView shares;
};

}  // namespace opkiln::ops
