#include "ops/roi/roi_plan.h"

#include <algorithm>
#include <tuple>

namespace opkiln::ops {
namespace {

// With more samples in a bin than this, those that share a pixel share a tap.
constexpr int kFewSamples = 2;

int length_of(Range range) { return std::max(range.end - range.begin, 0); }

// At least as many as AxisTaps::fill makes, or the pixels in all of a pool op's windows.
template <class Real>
int64_t count_taps(RoiKind kind, const RoiAxis<Real>& axis, int bins) {
  if (is_sampled(kind) && axis.samples <= kFewSamples) return int64_t{2} * axis.samples * bins;
  int64_t count = 0;
  for (int bin = 0; bin < bins; ++bin) {
    const int pixels = length_of(extent_of(kind, axis, {bin, bin + 1}));
    count += is_sampled(kind) ? std::min<int64_t>(pixels, int64_t{2} * axis.samples) : pixels;
  }
  return count;
}

template <class Real>
Tap<Real>* add_window(const RoiAxis<Real>& axis, int bin, Tap<Real>* next) {
  const Range window = window_of(axis, bin);
  for (int pixel = window.begin; pixel < window.end; ++pixel) {
    *next++ = {pixel, Real(1) / Real(length_of(window))};
  }
  return next;
}

template <class Real>
Tap<Real>* add_samples(const RoiAxis<Real>& axis, int bin, Real share, TapUse use,
                       Tap<Real>* const first) {
  const bool merges = use == TapUse::kBackward || axis.samples > kFewSamples;
  Tap<Real>* next = first;
  // Samples come from left to right, so a pixel that has a tap has one of the last two.
  const auto add = [&](int pixel, Real weight) {
    if (use == TapUse::kBackward && weight == 0) return;
    for (int back = 1; merges && back <= 2 && back <= next - first; ++back) {
      if (next[-back].pixel != pixel) continue;
      next[-back].weight += weight;
      return;
    }
    *next++ = {pixel, weight};
  };
  const Range samples = samples_near(axis, bin, {0, axis.size});
  for (int step = samples.begin; step < samples.end; ++step) {
    const int index = axis.bin_size < 0 ? samples.begin + samples.end - 1 - step : step;
    const Sample<Real> sample = sample_at(sample_position(axis, bin, index), axis.size);
    if (!sample.inside) continue;
    add(sample.low, (1 - sample.fraction) * share);
    add(sample.high, sample.fraction * share);
  }
  return next;
}

}  // namespace

template <class Real>
void AxisTaps<Real>::fill(RoiKind kind, const RoiAxis<Real>& axis, Range bins, TapUse use) {
  const RoiAxis<Real> copy = axis;  // Which no store to a tap can change.
  const Real share = Real(1) / Real(std::max(axis.samples, 1));
  Tap<Real>* next = taps_;
  starts_[bins.begin] = 0;
  for (int bin = bins.begin; bin < bins.end; ++bin) {
    next =
        is_sampled(kind) ? add_samples(copy, bin, share, use, next) : add_window(copy, bin, next);
    starts_[bin + 1] = next - taps_;
  }
}

template <class Real>
Status RoiPlan<Real>::make(const RoiArgs& args, Context& context, const Items<int32_t>* chosen) {
  const RoiList<Real> list(args);
  const RoiSettings<Real>& settings = list.settings;
  const int64_t count = chosen != nullptr ? chosen->size() : list.count;
  PlannedRoi<Real>* rois = nullptr;
  OPKILN_TRY(context.scratch(rois, count));
  rois_ = {rois, rois + count};
  int64_t most_taps = 0;
  for (int index = 0; index < count; ++index) {
    const int row = chosen != nullptr ? chosen->first[index] : index;
    const Roi<Real> roi = list[row];
    rois[index] = {roi, row, extent_of(args.kind, roi.y, {0, settings.pooled_height})};
    const int64_t down = count_taps(args.kind, roi.y, settings.pooled_height);
    const int64_t across = count_taps(args.kind, roi.x, settings.pooled_width);
    reads_ += static_cast<double>(down) * static_cast<double>(across);
    most_taps = std::max({most_taps, down, across});
  }
  std::sort(rois, rois + count, [](const PlannedRoi<Real>& a, const PlannedRoi<Real>& b) {
    return std::tie(a.image, a.rows.begin, a.row) < std::tie(b.image, b.rows.begin, b.row);
  });

  int image = -1;
  int reached = 0;
  for (const PlannedRoi<Real>& roi : rois_) {
    if (roi.image != image) reached = 0;
    image = roi.image;
    const int rows = length_of({std::max(reached, roi.rows.begin), roi.rows.end});
    pixels_in_reach_ += static_cast<double>(rows) * settings.width;
    reached = std::max(reached, roi.rows.end);
  }

  // Whole cache lines, so that no two workers share one.
  taps_per_axis_ = args.kind == RoiKind::kPool ? 0 : round_up(most_taps, 16);
  starts_per_axis_ = round_up(std::max(args.pooled_height, args.pooled_width) + 1, 16);
  OPKILN_TRY(context.scratch(taps_, 2 * taps_per_axis_ * context.threads()));
  return context.scratch(starts_, 2 * starts_per_axis_ * context.threads());
}

template <class Real>
Items<PlannedRoi<Real>> RoiPlan<Real>::of_image(int64_t image) const {
  const auto start_of = [&](int64_t wanted) {
    return std::partition_point(rois_.begin(), rois_.end(),
                                [&](const PlannedRoi<Real>& roi) { return roi.image < wanted; });
  };
  return {start_of(image), start_of(image + 1)};
}

template <class Real>
RoiTaps<Real> RoiPlan<Real>::taps_for(int worker) const {
  const auto axis = [&](int64_t index) {
    return AxisTaps<Real>(taps_ + index * taps_per_axis_, starts_ + index * starts_per_axis_);
  };
  return {axis(2 * worker), axis(2 * worker + 1)};
}

template class AxisTaps<float>;
template class AxisTaps<double>;
template class RoiPlan<float>;
template class RoiPlan<double>;

}  // namespace opkiln::ops
