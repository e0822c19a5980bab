#pragma once

#include <cstdint>

#include "ops/roi/pyramid.h"
#include "ops/roi/roi_plan.h"

namespace opkiln::ops {

struct MultiScaleArgs {
  TensorList features;
  TensorView rois;
  IntList levels;
  int64_t pooled_height = 0;
  int64_t pooled_width = 0;
  int64_t sampling_ratio = 0;
  double canonical_scale = 224;
  int64_t canonical_level = 4;
  TensorView pooled;

  Pyramid pyramid() const {
    return {features.size, static_cast<int>(levels[0]), static_cast<int>(levels[levels.size - 1]),
            static_cast<float>(canonical_scale), static_cast<float>(canonical_level)};
  }
};

// The roi_align of every RoI in one of the features.
RoiArgs args_of_level(const MultiScaleArgs& args, int index);

// Writes only these rows of a roi_align's output.
using AlignRows = Status(const RoiArgs& args, Items<int32_t> rows, Context& context);

// Sorts the RoIs by level, and hands each level's to `align`.
Status align_levels(const MultiScaleArgs& args, AlignRows* align, Context& context);

OPKILN_DECLARE_SIMD(Status multi_scale_roi_align(const MultiScaleArgs& args, Context& context))

}  // namespace opkiln::ops
