#include <array>

#include "kernels/metal/arguments.h"
#include "ops/roi/multi_scale.h"
#include "ops/roi/roi.h"
#include "ops/roi/roi_tiles.h"

OPKILN_METAL_SHADER(kShader, roi);

namespace opkiln::ops {
namespace {

using metal::Int2;

constexpr double kWorkPerBin = 16;  // Four samples of four pixels.

// The function takes `own`, then OPKILN_ROI_PARAMETERS.
template <class... Own>
Status launch(const RoiArgs& args, Context& context, const char* function, const metal::Grid& grid,
              const Own&... own) {
  OPKILN_TRY(metal::expect_work(context, kWorkPerBin * args.pooled.numel()));
  // ExecuTorch's tensors are on the CPU, where a bad image is an error whatever runs the op.
  if (args.rois.device == Device::kCpu) OPKILN_TRY(check_images(args));
  const RoiList<float> rois(args);
  const RoiSettings<float>& settings = rois.settings;
  return metal::launch(
      context, kShader, function, grid,
      {own..., args.rois, metal::dtypes_of(args.rois, args.features), settings.spatial_scale,
       Int2(static_cast<int>(args.kind), rois.count), Int2(settings.images, args.features.size(1)),
       Int2(settings.height, settings.width), Int2(settings.pooled_height, settings.pooled_width),
       Int2(settings.sampling_ratio, settings.aligned ? 1 : 0)});
}

Status forward(const RoiArgs& args, Context& context) {
  const int64_t count = args.pooled.numel();
  const int64_t* strides = args.features.strides;
  return launch(args, context, "roi_forward", metal::grid_of(count), args.features, args.pooled,
                count, strides[0], strides[1], strides[2], strides[3]);
}

Status pool_forward(const RoiPoolArgs& args, Context& context) {
  const int64_t count = args.pooled.numel();
  const int64_t* strides = args.features.strides;
  return launch(args, context, "roi_pool_forward", metal::grid_of(count), args.features,
                args.pooled, args.argmax, count, strides[0], strides[1], strides[2], strides[3]);
}

Status multi_scale(const MultiScaleArgs& args, Context& context) {
  const int64_t count = args.pooled.numel();
  const Pyramid pyramid = args.pyramid();
  const auto canonical = std::array{pyramid.canonical_scale, pyramid.canonical_level};
  for (int index = 0; index < pyramid.count; ++index) {
    const auto levels =
        std::array{static_cast<int16_t>(index), static_cast<int16_t>(pyramid.count),
                   static_cast<int16_t>(pyramid.first), static_cast<int16_t>(pyramid.last)};
    const int64_t* strides = args.features[index].strides;
    OPKILN_TRY(launch(args_of_level(args, index), context, "roi_level_forward",
                      metal::grid_of(count), args.features[index], args.pooled, count, strides[0],
                      strides[1], strides[2], strides[3], levels, canonical));
  }
  return Status::success();
}

Status backward(const RoiArgs& args, Context& context) {
  const int64_t* sizes = args.features.sizes;
  const metal::Size groups = {
      ceil_div(sizes[2], roi_tiles::kRows) * ceil_div(sizes[3], roi_tiles::kColumns),
      ceil_div(sizes[1], roi_tiles::kChannels), sizes[0]};
  return launch(args, context, "roi_backward", {groups, {tiles::kLanes}}, args.pooled,
                args.features);
}

Status pool_backward(const RoiPoolArgs& args, Context& context) {
  const int64_t* sizes = args.features.sizes;
  const metal::Size groups = {ceil_div(sizes[2] * sizes[3], roi_tiles::kBandPixels), sizes[1],
                              sizes[0]};
  return launch(args, context, "roi_pool_backward", {groups, {tiles::kLanes}}, args.pooled,
                args.argmax, args.features);
}

}  // namespace

OPKILN_METAL_KERNEL(roi_align, RoiAlignArgs, roi_kernel<forward>)
OPKILN_METAL_KERNEL(roi_pool, RoiPoolArgs, pool_forward)
OPKILN_METAL_KERNEL(ps_roi_align, PsRoiAlignArgs, roi_kernel<forward>)
OPKILN_METAL_KERNEL(ps_roi_pool, PsRoiPoolArgs, roi_kernel<forward>)
OPKILN_METAL_KERNEL(multi_scale_roi_align, MultiScaleArgs, multi_scale)
OPKILN_METAL_KERNEL(_roi_align_backward, RoiAlignArgs, roi_kernel<backward>)
OPKILN_METAL_KERNEL(_roi_pool_backward, RoiPoolArgs, pool_backward)
OPKILN_METAL_KERNEL(_ps_roi_align_backward, PsRoiAlignArgs, roi_kernel<backward>)
OPKILN_METAL_KERNEL(_ps_roi_pool_backward, PsRoiPoolArgs, roi_kernel<backward>)

}  // namespace opkiln::ops
