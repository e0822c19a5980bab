// One launch for all levels, so the host never learns which RoI reads which.
#include "opkiln/cuda.cuh"
#include "ops/roi/multi_scale.h"

namespace opkiln::ops {
namespace {

constexpr int kThreads = 256;
constexpr int kResultsPerBlock = 8 * kThreads;

template <class Real>
struct Levels {
  struct {
    const void* data;
    int64_t strides[4];
    Real spatial_scale;
    int height;
    int width;
  } each[IntList::kCapacity];
};

// Blocks along x take one RoI each, and those along y share its results.
template <class T>
__global__ void __launch_bounds__(kThreads)
    align_in_levels(const __grid_constant__ Levels<RealFor<T>> levels, Pyramid pyramid,
                    RoiList<RealFor<T>> rois, int channels, T* output) {
  const int64_t row = blockIdx.x;
  const auto side = [&](int low) -> float {
    return static_cast<float>(rois.field(row, low + 2)) - static_cast<float>(rois.field(row, low));
  };
  const int index = pyramid.index_of(side(1), side(2));
  const auto& level = levels.each[max(index, 0)];
  rois.settings.kind = RoiKind::kAlign;
  rois.settings.spatial_scale = level.spatial_scale;
  rois.settings.height = index < 0 ? 0 : level.height;
  rois.settings.width = level.width;
  const auto roi = rois[row];
  const T* image = static_cast<const T*>(level.data) + max(roi.image, 0) * level.strides[0];
  const int width = rois.settings.pooled_width;
  const int bins = rois.settings.pooled_height * width;
  const int64_t results = int64_t{channels} * bins;
  for (int64_t at = blockIdx.y * kThreads + threadIdx.x; at < results; at += gridDim.y * kThreads) {
    const int64_t channel = at / bins;
    const auto bin = static_cast<int>(at - channel * bins);
    const StridedPlane<T> plane = {image + channel * level.strides[1], level.strides[2],
                                   level.strides[3]};
    output[row * results + at] = T(sampled_mean(plane, roi, bin / width, bin % width));
  }
}

template <class T>
Status align(const MultiScaleArgs& args, Context& context) {
  using Real = RealFor<T>;
  Levels<Real> levels = {};
  for (int index = 0; index < args.features.size; ++index) {
    const RoiSettings<Real> settings = RoiList<Real>(args_of_level(args, index)).settings;
    const int64_t* strides = args.features[index].strides;
    levels.each[index] = {args.features[index].data,
                          {strides[0], strides[1], strides[2], strides[3]},
                          settings.spatial_scale,
                          settings.height,
                          settings.width};
  }
  const int64_t results = args.pooled.numel() / args.rois.size(0);
  const dim3 blocks(args.rois.size(0),
                    std::min<int64_t>(ceil_div(results, kResultsPerBlock), 4096));
  return cuda::launch(context, {blocks, kThreads}, align_in_levels<T>, levels, args.pyramid(),
                      RoiList<Real>(args_of_level(args, 0)), static_cast<int>(args.pooled.size(1)),
                      args.pooled.as<T>());
}

Status multi_scale_cuda(const MultiScaleArgs& args, Context& context) {
  if (args.pooled.numel() == 0) return Status::success();
  return visit_real(args.pooled.dtype,
                    [&](auto zero) { return align<decltype(zero)>(args, context); });
}

}  // namespace

OPKILN_KERNELS(multi_scale_roi_align, MultiScaleArgs) {
  op.kernel(Device::kCuda, multi_scale_cuda);
}

}  // namespace opkiln::ops
