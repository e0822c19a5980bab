// What the tuned CPU kernels work out about the RoIs before they touch a pixel.
#pragma once

#include <cstdint>

#include "ops/roi/roi.h"

namespace opkiln::ops {

template <class T>
struct Items {
  const T* first;
  const T* last;

  const T* begin() const { return first; }
  const T* end() const { return last; }
  int64_t size() const { return last - first; }
};

// A row or column of pixels, and what it weighs in a bin's mean.
template <class Real>
struct Tap {
  int pixel;
  Real weight;
};

// Forward, a pixel of zero weight is still read, as torchvision does, so that most bins have the
// same count of taps. Backward, it would turn an infinite gradient into NaN where nothing was read.
enum class TapUse { kForward, kBackward };

// The taps of a RoI's bins along one axis. A bin's mean is a sum over its pairs of taps.
template <class Real>
class AxisTaps {
 public:
  AxisTaps(Tap<Real>* taps, int64_t* starts) : taps_(taps), starts_(starts) {}

  // Not for roi_pool.
  void fill(RoiKind kind, const RoiAxis<Real>& axis, Range bins, TapUse use);

  Items<Tap<Real>> operator[](int bin) const {
    return {taps_ + starts_[bin], taps_ + starts_[bin + 1]};
  }

 private:
  Tap<Real>* taps_;
  int64_t* starts_;
};

template <class Real>
struct RoiTaps {
  AxisTaps<Real> y;
  AxisTaps<Real> x;
};

template <class Real>
struct PlannedRoi : Roi<Real> {
  int row;     // In `rois`.
  Range rows;  // Of the pixels that it reads.
};

// The RoIs, by image and then from top to bottom, so that each finds its pixels in the cache. That
// is also the order in which gradients are summed.
template <class Real>
class RoiPlan {
 public:
  // Of the `chosen` rows of `rois`, or of all.
  Status make(const RoiArgs& args, Context& context, const Items<int32_t>* chosen = nullptr);

  Items<PlannedRoi<Real>> all() const { return rois_; }
  Items<PlannedRoi<Real>> of_image(int64_t image) const;

  // About how many pixels the RoIs read from one channel, and how many are in the rows they touch.
  double reads() const { return reads_; }
  double pixels_in_reach() const { return pixels_in_reach_; }

  // Room for the taps of any one RoI.
  RoiTaps<Real> taps_for(int worker) const;

 private:
  Items<PlannedRoi<Real>> rois_ = {};
  double reads_ = 0;
  double pixels_in_reach_ = 0;
  Tap<Real>* taps_ = nullptr;
  int64_t* starts_ = nullptr;
  int64_t taps_per_axis_ = 0;
  int64_t starts_per_axis_ = 0;
};

}  // namespace opkiln::ops
