#pragma once

#include <cstdint>

#include "opkiln/op.h"
#include "ops/real.h"
#include "ops/roi/roi_math.h"

namespace opkiln::ops {

inline constexpr int64_t kMaxPooledSide = 1 << 14;

// The arguments of the four ops and of their backward ops, so that they share their kernels.
struct RoiArgs {
  explicit RoiArgs(RoiKind kind) : kind(kind) {}

  RoiKind kind;
  TensorView features;  // The input, or its gradient.
  TensorView rois;
  TensorView pooled;  // The output, or its gradient.
  TensorView argmax;  // Only for roi_pool.
  double spatial_scale = 1;
  int64_t pooled_height = 0;
  int64_t pooled_width = 0;
  int64_t sampling_ratio = 0;
  bool aligned = true;

  // The input's shape, for a backward op's declaration. Kernels read it from `features`.
  int64_t images = 0;
  int64_t channels = 0;
  int64_t height = 0;
  int64_t width = 0;

  int64_t bins() const { return pooled_height * pooled_width; }

  // Elements of `pooled` for each RoI and channel of the input.
  int64_t bins_per_channel() const { return is_position_sensitive(kind) ? 1 : bins(); }
};

template <RoiKind Kind>
struct RoiArgsOf : RoiArgs {
  RoiArgsOf() : RoiArgs(Kind) {}
};

using RoiAlignArgs = RoiArgsOf<RoiKind::kAlign>;
using RoiPoolArgs = RoiArgsOf<RoiKind::kPool>;
using PsRoiAlignArgs = RoiArgsOf<RoiKind::kPsAlign>;
using PsRoiPoolArgs = RoiArgsOf<RoiKind::kPsPool>;

// A kernel of all four ops, as a kernel of one.
template <Status (*Kernel)(const RoiArgs&, Context&), class Args>
Status roi_kernel(const Args& args, Context& context) {
  return Kernel(args, context);
}

// `rois`, small enough to pass to a GPU kernel.
template <class Real>
struct RoiList {
  explicit RoiList(const RoiArgs& args)
      : settings{args.kind,
                 static_cast<Real>(args.spatial_scale),
                 static_cast<int>(args.features.size(0)),
                 static_cast<int>(args.features.size(2)),
                 static_cast<int>(args.features.size(3)),
                 static_cast<int>(args.pooled_height),
                 static_cast<int>(args.pooled_width),
                 args.sampling_ratio > 0 ? static_cast<int>(args.sampling_ratio) : 0,
                 args.aligned},
        data(args.rois.data),
        dtype(args.rois.dtype),
        count(static_cast<int>(args.rois.size(0))) {}

  OPKILN_HOST_DEVICE Real field(int64_t roi, int column) const {
    return load_number<Real>(data, dtype, roi * 5 + column);
  }

  OPKILN_HOST_DEVICE Roi<Real> operator[](int64_t roi) const {
    return make_roi(settings, field(roi, 0), field(roi, 1), field(roi, 2), field(roi, 3),
                    field(roi, 4));
  }

  RoiSettings<Real> settings;
  const void* data;
  DType dtype;
  int count;
};

// One channel of one image.
template <class T>
struct StridedPlane {
  const T* first;
  int64_t row_stride;
  int64_t column_stride;

  OPKILN_HOST_DEVICE RealFor<T> operator()(int y, int x) const {
    return first[y * row_stride + x * column_stride];
  }
};

// Image -1, which is never read, stands for the first.
template <class T>
OPKILN_HOST_DEVICE StridedPlane<T> plane_of(const TensorView& features, int image,
                                            int64_t channel) {
  return {features.as<T>() + larger(image, 0) * features.strides[0] + channel * features.strides[1],
          features.strides[2], features.strides[3]};
}

Status check_roi(const RoiArgs& args, Context& context);

// For CPU kernels: on a GPU, the error would cost a synchronization.
Status check_images(const RoiArgs& args);

Status roi_forward_reference(const RoiArgs& args, Context& context);
Status roi_backward_reference(const RoiArgs& args, Context& context);

OPKILN_DECLARE_SIMD(template <RoiKind Kind>
                    Status roi_forward(const RoiArgsOf<Kind>& args, Context& context))
OPKILN_DECLARE_SIMD(template <RoiKind Kind>
                    Status roi_backward(const RoiArgsOf<Kind>& args, Context& context))

}  // namespace opkiln::ops
