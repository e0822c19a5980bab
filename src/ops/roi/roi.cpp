// Declares roi_align, roi_pool, ps_roi_align, ps_roi_pool and their backward ops.
#include "ops/roi/roi.h"

#include <cinttypes>
#include <cmath>

namespace opkiln::ops {
namespace {

// A float counts images and pixels exactly, and an int counts RoIs, bins and a plane's pixels.
constexpr int64_t kMaxImages = 1 << 24;
constexpr int64_t kMaxChannels = 1 << 24;
constexpr int64_t kMaxSide = 1 << 20;
constexpr int64_t kMaxPlane = 1 << 30;
constexpr int64_t kMaxRois = 1 << 30;
constexpr int64_t kMaxSamplingRatio = 1024;

constexpr const char* pooled_shape(RoiKind kind) {
  return is_position_sensitive(kind)
             ? "[K, C / (pooled_height * pooled_width), pooled_height, pooled_width]"
             : "[K, C, pooled_height, pooled_width]";
}

template <RoiKind Kind>
void declare_geometry(Op<RoiArgsOf<Kind>>& op) {
  op.input(&RoiArgs::rois, "rois", "[K, 5]", kNumbers,
           "Rows of (image, x1, y1, x2, y2). One with a coordinate that is not finite gives zeros. "
           "An image out of range is an error on the CPU, and gives zeros on a GPU.")
      .constant();
  op.scalar(&RoiArgs::spatial_scale, "spatial_scale", "Turns the coordinates into input's pixels.");
  op.scalar(&RoiArgs::pooled_height, "pooled_height", "Rows of bins.").range(1, kMaxPooledSide);
  op.scalar(&RoiArgs::pooled_width, "pooled_width", "Columns of bins.").range(1, kMaxPooledSide);
  if (is_sampled(Kind)) {
    op.scalar(&RoiArgs::sampling_ratio, "sampling_ratio",
              "Samples along each side of a bin. Zero or less takes about one for each pixel.");
  }
  if (Kind == RoiKind::kAlign) {
    op.scalar(&RoiArgs::aligned, "aligned", "Whether a pixel's centre is at 0.5 rather than 0.");
  }
  op.check(roi_kernel<check_roi>);
}

template <RoiKind Kind>
void declare_forward(Op<RoiArgsOf<Kind>>& op, const char* backward, const char* doc) {
  op.doc(doc);
  op.input(&RoiArgs::features, "input", "[N, C, H, W]", kReals, "The feature maps.").any_strides();
  declare_geometry(op);
  op.output(&RoiArgs::pooled, "output", pooled_shape(Kind), dtype_of("input"), "Each RoI's bins.");
  if (Kind == RoiKind::kPool) {
    op.output(&RoiArgs::argmax, "argmax", pooled_shape(Kind), DType::kInt32,
              "Where each maximum was, as y * W + x, or -1.")
        .constant();
  }
  op.backward(backward);
  op.kernel(Device::kCpu, roi_kernel<roi_forward_reference>);
  op.kernel(OPKILN_SIMD_VERSIONS(roi_forward<Kind>));
}

template <RoiKind Kind>
void declare_backward(Op<RoiArgsOf<Kind>>& op) {
  op.doc("The gradient of a RoI op's input, with the same bits on every run.");
  op.input(&RoiArgs::pooled, "grad_output", pooled_shape(Kind), kReals, "The bins' gradient.");
  if (Kind == RoiKind::kPool) {
    op.input(&RoiArgs::argmax, "argmax", pooled_shape(Kind), DType::kInt32, "From roi_pool.");
  }
  declare_geometry(op);
  op.scalar(&RoiArgs::images, "N", "The input's images.").range(0, kMaxImages).symbolic();
  op.scalar(&RoiArgs::channels, "C", "The input's channels.").range(0, kMaxChannels).symbolic();
  op.scalar(&RoiArgs::height, "H", "The input's height.").range(0, kMaxSide).symbolic();
  op.scalar(&RoiArgs::width, "W", "The input's width.").range(0, kMaxSide).symbolic();
  op.output(&RoiArgs::features, "grad_input", "[N, C, H, W]", dtype_of("grad_output"),
            "The input's gradient.");
  op.kernel(Device::kCpu, roi_kernel<roi_backward_reference>);
  op.kernel(OPKILN_SIMD_VERSIONS(roi_backward<Kind>));
}

}  // namespace

// A backward op's `features` is an output, whose shape is settled by now.
Status check_roi(const RoiArgs& args, Context& /*context*/) {
  const int64_t* sizes = args.features.sizes;
  OPKILN_REQUIRE(sizes[0] <= kMaxImages && sizes[1] <= kMaxChannels && sizes[2] <= kMaxSide &&
                     sizes[3] <= kMaxSide && sizes[2] * sizes[3] <= kMaxPlane,
                 "input can have at most 2^24 images and channels, 2^20 pixels a side and 2^30 a "
                 "plane, got [%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 "]",
                 sizes[0], sizes[1], sizes[2], sizes[3]);
  OPKILN_REQUIRE(args.rois.size(0) <= kMaxRois, "rois can have at most 2^30 rows, got %" PRId64,
                 args.rois.size(0));
  OPKILN_REQUIRE(std::isfinite(args.spatial_scale), "spatial_scale must be finite, got %g",
                 args.spatial_scale);
  OPKILN_REQUIRE(args.sampling_ratio <= kMaxSamplingRatio,
                 "sampling_ratio must be at most %" PRId64 ", got %" PRId64, kMaxSamplingRatio,
                 args.sampling_ratio);
  OPKILN_REQUIRE(!is_position_sensitive(args.kind) || sizes[1] % args.bins() == 0,
                 "input's channels must be a multiple of pooled_height * pooled_width, which is "
                 "%" PRId64 ", got %" PRId64,
                 args.bins(), sizes[1]);
  return Status::success();
}

Status check_images(const RoiArgs& args) {
  const RoiList<double> rois(args);
  for (int roi = 0; roi < rois.count; ++roi) {
    OPKILN_REQUIRE(is_image(rois.field(roi, 0), rois.settings.images),
                   "rois must name one of input's %d images, got %g in row %d",
                   rois.settings.images, rois.field(roi, 0), roi);
  }
  return Status::success();
}

OPKILN_OP(roi_align, RoiAlignArgs) {
  declare_forward(op, "_roi_align_backward",
                  "Cuts each box into bins, and takes the mean of bilinear samples in each.");
  op.stands_for("torchvision::roi_align");
}
OPKILN_OP(roi_pool, RoiPoolArgs) {
  declare_forward(op, "_roi_pool_backward",
                  "Cuts each box into bins of whole pixels, and takes the maximum of each.");
  op.stands_for("torchvision::roi_pool");
}
OPKILN_OP(ps_roi_align, PsRoiAlignArgs) {
  declare_forward(op, "_ps_roi_align_backward",
                  "As an aligned roi_align, but each bin reads channels of its own.");
  op.stands_for("torchvision::ps_roi_align");
}
OPKILN_OP(ps_roi_pool, PsRoiPoolArgs) {
  declare_forward(
      op, "_ps_roi_pool_backward",
      "Cuts each box into bins of whole pixels, and averages each in its own channels.");
  op.stands_for("torchvision::ps_roi_pool");
}

OPKILN_OP(_roi_align_backward, RoiAlignArgs) { declare_backward(op); }
OPKILN_OP(_roi_pool_backward, RoiPoolArgs) { declare_backward(op); }
OPKILN_OP(_ps_roi_align_backward, PsRoiAlignArgs) { declare_backward(op); }
OPKILN_OP(_ps_roi_pool_backward, PsRoiPoolArgs) { declare_backward(op); }

}  // namespace opkiln::ops
