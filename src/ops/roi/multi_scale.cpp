#include "ops/roi/multi_scale.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace opkiln::ops {
namespace {

Status check_levels(const MultiScaleArgs& args, Context& context) {
  OPKILN_REQUIRE(args.levels.size == args.features.size,
                 "levels must have a value for each of the %d features, got %d", args.features.size,
                 args.levels.size);
  OPKILN_REQUIRE(args.canonical_scale > 0, "canonical_scale must be positive, got %g",
                 args.canonical_scale);
  for (int index = 0; index < args.features.size; ++index) {
    OPKILN_TRY(check_roi(args_of_level(args, index), context));
  }
  return Status::success();
}

int index_of(const MultiScaleArgs& args, int64_t row) {
  const auto field = [&](int column) {
    return load_number<float>(args.rois.data, args.rois.dtype, 5 * row + column);
  };
  return args.pyramid().index_of(field(3) - field(1), field(4) - field(2));
}

Status align_rows_reference(const RoiArgs& args, Items<int32_t> rows, Context& context) {
  for (const int32_t row : rows) {
    RoiArgs one = args;
    for (TensorView* view : {&one.rois, &one.pooled}) {
      view->data = view->as<char>() + row * (view->numel() / view->size(0)) * size_of(view->dtype);
      view->sizes[0] = 1;
    }
    OPKILN_TRY(roi_forward_reference(one, context));
  }
  return Status::success();
}

Status multi_scale_reference(const MultiScaleArgs& args, Context& context) {
  return align_levels(args, align_rows_reference, context);
}

}  // namespace

RoiArgs args_of_level(const MultiScaleArgs& args, int index) {
  RoiArgs level(RoiKind::kAlign);
  level.features = args.features[index];
  level.rois = args.rois;
  level.pooled = args.pooled;
  level.spatial_scale = std::ldexp(1.0, static_cast<int>(-args.levels[index]));
  level.pooled_height = args.pooled_height;
  level.pooled_width = args.pooled_width;
  level.sampling_ratio = args.sampling_ratio;
  level.aligned = false;
  return level;
}

Status align_levels(const MultiScaleArgs& args, AlignRows* align, Context& context) {
  OPKILN_TRY(check_images(args_of_level(args, 0)));
  if (args.pooled.numel() == 0) return Status::success();
  const int64_t count = args.rois.size(0);
  int32_t* rows = nullptr;
  OPKILN_TRY(context.scratch(rows, count));
  int32_t* const end = rows + count;
  for (int32_t row = 0; row < count; ++row) rows[row] = row;
  for (int index = 0; index < args.features.size; ++index) {
    int32_t* rest =
        std::partition(rows, end, [&](int row) { return index_of(args, row) == index; });
    if (rest > rows) OPKILN_TRY(align(args_of_level(args, index), {rows, rest}, context));
    rows = rest;
  }
  const int64_t bytes = args.pooled.numel() / count * size_of(args.pooled.dtype);
  for (; rows < end; ++rows) std::memset(args.pooled.as<char>() + *rows * bytes, 0, bytes);
  return Status::success();
}

OPKILN_OP(multi_scale_roi_align, MultiScaleArgs) {
  op.doc("roi_align of each box in the level of a feature pyramid that suits its size.");
  op.input(&MultiScaleArgs::features, "features", "[N, C, *H, *W]", kReals,
           "The levels, from the finest.")
      .any_strides();
  op.input(&MultiScaleArgs::rois, "rois", "[K, 5]", kNumbers,
           "Rows of (image, x1, y1, x2, y2), in the image's pixels.")
      .constant();
  op.scalar(&MultiScaleArgs::levels, "levels",
            "For each of the features, log2 of the image's size over its own.")
      .range(-32, 32);
  op.scalar(&MultiScaleArgs::pooled_height, "pooled_height", "Rows of bins.")
      .range(1, kMaxPooledSide);
  op.scalar(&MultiScaleArgs::pooled_width, "pooled_width", "Columns of bins.")
      .range(1, kMaxPooledSide);
  op.scalar(&MultiScaleArgs::sampling_ratio, "sampling_ratio", "As for roi_align.");
  op.scalar(&MultiScaleArgs::canonical_scale, "canonical_scale",
            "The side of a box that goes to canonical_level. Half of it goes one level lower.")
      .defaults_to("224.0");
  op.scalar(&MultiScaleArgs::canonical_level, "canonical_level", "The level of such a box.")
      .defaults_to("4");
  op.output(&MultiScaleArgs::pooled, "output", "[K, C, pooled_height, pooled_width]",
            dtype_of("features"), "Each RoI's bins.");
  op.check(check_levels);
  op.kernel(Device::kCpu, multi_scale_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(multi_scale_roi_align));
}

}  // namespace opkiln::ops
