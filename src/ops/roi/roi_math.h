// The geometry of the four RoI ops, and the value of one bin. See ops/scalar_math.h for the rules
// that let every device compile this.
//
// A RoI is cut into a grid of bins, and its two axes are independent. Along one axis, a bin of an
// align op is a run of evenly spaced samples, each between two pixels; a bin of a pool op is a
// window of whole pixels. The order of the operations is torchvision's, because a last bit decides
// whether a sample is inside the image and where a window ends.
#pragma once

#include "ops/scalar_math.h"

namespace opkiln {
namespace ops {

enum class RoiKind : int { kAlign, kPool, kPsAlign, kPsPool };

OPKILN_HOST_DEVICE constexpr bool is_sampled(RoiKind kind) {
  return kind == RoiKind::kAlign || kind == RoiKind::kPsAlign;
}

// Each channel of the input serves one bin: channel = (out * pooled_height + y) * pooled_width + x.
OPKILN_HOST_DEVICE constexpr bool is_position_sensitive(RoiKind kind) {
  return kind == RoiKind::kPsAlign || kind == RoiKind::kPsPool;
}

template <class Real>
struct RoiSettings {
  RoiKind kind;
  Real spatial_scale;
  int images;
  int height;
  int width;
  int pooled_height;
  int pooled_width;
  int sampling_ratio;
  bool aligned;
};

template <class Real>
struct RoiAxis {
  Real start;
  Real bin_size;  // Negative for an inverted box that is aligned.
  int samples;    // In each bin.
  int size;       // The pixels that a bin may read.
};

// A RoI that gives zeros and takes no gradient has image -1, no samples and empty windows.
template <class Real>
struct Roi {
  int image;
  RoiAxis<Real> y;
  RoiAxis<Real> x;
};

// [begin, end), which is empty unless begin < end.
struct Range {
  int begin;
  int end;
};

template <class Real>
OPKILN_HOST_DEVICE inline RoiAxis<Real> make_axis(RoiSettings<Real> settings, Real low, Real high,
                                                  int bins, int size) {
  low = product(low, settings.spatial_scale);
  high = product(high, settings.spatial_scale);
  if (!isfinite(high - low)) return {0, 0, 0, 0};
  if (!is_sampled(settings.kind)) {
    // roi_pool includes a box's last pixel. ps_roi_pool excludes it, and the image's last too.
    const int inclusive = settings.kind == RoiKind::kPool ? 1 : 0;
    const Real length = larger(round(high) - round(low) + Real(inclusive), Real(1));
    return {round(low), length / Real(bins), 1, larger(size - 1 + inclusive, 0)};
  }
  const Real shift = settings.aligned ? Real(0.5F) : Real(0);
  const Real length = (high - shift) - (low - shift);
  const Real bin_size = (settings.aligned ? length : larger(length, Real(1))) / Real(bins);
  // Past this many samples, the image's share of a bin's mean is nothing.
  const int most = 1 << 30;
  const int adaptive = bin_size > Real(most) ? 0 : clamp_to_int(ceil(bin_size), most);
  return {low - shift, bin_size, settings.sampling_ratio > 0 ? settings.sampling_ratio : adaptive,
          size};
}

template <class Real>
OPKILN_HOST_DEVICE inline bool is_image(Real index, int images) {
  return index >= Real(0) && index < Real(images);
}

// Takes a row of `rois`.
template <class Real>
OPKILN_HOST_DEVICE inline Roi<Real> make_roi(RoiSettings<Real> settings, Real image, Real x1,
                                             Real y1, Real x2, Real y2) {
  const RoiAxis<Real> y = make_axis(settings, y1, y2, settings.pooled_height, settings.height);
  const RoiAxis<Real> x = make_axis(settings, x1, x2, settings.pooled_width, settings.width);
  const bool empty = y.samples == 0 || x.samples == 0 || y.size == 0 || x.size == 0;
  if (empty || !is_image(image, settings.images)) return {-1, {0, 0, 0, 0}, {0, 0, 0, 0}};
  return {static_cast<int>(image), y, x};
}

// The pixels of a pool op's bin.
template <class Real>
OPKILN_HOST_DEVICE inline Range window_of(RoiAxis<Real> axis, int bin) {
  return {clamp_to_int(floor(Real(bin) * axis.bin_size) + axis.start, axis.size),
          clamp_to_int(ceil(Real(bin + 1) * axis.bin_size) + axis.start, axis.size)};
}

template <class Real>
OPKILN_HOST_DEVICE inline Real sample_position(RoiAxis<Real> axis, int bin, int sample) {
  const Real offset = product(Real(sample) + Real(0.5F), axis.bin_size) / Real(axis.samples);
  return axis.start + product(Real(bin), axis.bin_size) + offset;
}

// A sample is low * (1 - fraction) + high * fraction, or zero unless it is `inside`.
template <class Real>
struct Sample {
  bool inside;
  int low;
  int high;
  Real fraction;
};

template <class Real>
OPKILN_HOST_DEVICE inline Sample<Real> sample_at(Real position, int size) {
  const Real clamped = smaller(larger(position, Real(0)), Real(size - 1));
  const int low = static_cast<int>(clamped);
  return {position >= Real(-1) && position <= Real(size), low, smaller(low + 1, size - 1),
          clamped - Real(low)};
}

template <class Real>
OPKILN_HOST_DEVICE inline int count_samples_before(RoiAxis<Real> axis, int bin, Real position) {
  Range range = {0, axis.samples};
  while (range.begin < range.end) {
    const int middle = range.begin + (range.end - range.begin) / 2;
    if (sample_position(axis, bin, middle) < position) {
      range.begin = middle + 1;
    } else {
      range.end = middle;
    }
  }
  return range.begin;
}

// Includes each sample of a bin that touches `pixels`. It keeps an enormous box as cheap as one
// that covers the image.
template <class Real>
OPKILN_HOST_DEVICE inline Range samples_near(RoiAxis<Real> axis, int bin, Range pixels) {
  if (axis.samples <= 8 || axis.bin_size <= Real(0)) return {0, axis.samples};
  return {count_samples_before(axis, bin, Real(pixels.begin - 1)),
          count_samples_before(axis, bin, Real(pixels.end + 1))};
}

// Includes each bin that touches `pixels`. The margins cover rounding.
template <class Real>
OPKILN_HOST_DEVICE inline Range bins_near(RoiAxis<Real> axis, int bins, Range pixels) {
  if (axis.bin_size == Real(0)) return {0, bins};
  const Real one_end = (Real(pixels.begin - 2) - axis.start) / axis.bin_size;
  const Real other_end = (Real(pixels.end + 1) - axis.start) / axis.bin_size;
  return {clamp_to_int(smaller(one_end, other_end) - Real(1), bins),
          clamp_to_int(larger(one_end, other_end) + Real(2), bins)};
}

// Includes each pixel that one of `bins` reads.
template <class Real>
OPKILN_HOST_DEVICE inline Range extent_of(RoiKind kind, RoiAxis<Real> axis, Range bins) {
  if (axis.samples == 0) return {0, 0};
  if (!is_sampled(kind))
    return {window_of(axis, bins.begin).begin, window_of(axis, bins.end - 1).end};
  const Real first = sample_position(axis, bins.begin, 0);
  const Real last = sample_position(axis, bins.end - 1, axis.samples - 1);
  return {sample_at(smaller(first, last), axis.size).low,
          sample_at(larger(first, last), axis.size).high + 1};
}

template <class Real, int Count>
struct PixelWeights {
  Real values[Count];
};

// What Count pixels from `first` weigh in a bin's mean, along one axis; a pixel's whole weight is
// the product of two of these. A backward pass that gathers needs nothing else. Not for roi_pool.
template <int Count, class Real>
OPKILN_HOST_DEVICE inline PixelWeights<Real, Count> pixel_weights(RoiKind kind, RoiAxis<Real> axis,
                                                                  int bin, int first) {
  PixelWeights<Real, Count> weights = {};
  if (!is_sampled(kind)) {
    const Range window = window_of(axis, bin);
    const Real share = Real(1) / Real(larger(window.end - window.begin, 1));
    for (int i = 0; i < Count; ++i) {
      if (first + i >= window.begin && first + i < window.end) weights.values[i] = share;
    }
    return weights;
  }
  const Real share = Real(1) / Real(larger(axis.samples, 1));
  const Range samples = samples_near(axis, bin, Range{first, first + Count});
  for (int index = samples.begin; index < samples.end; ++index) {
    const Sample<Real> sample = sample_at(sample_position(axis, bin, index), axis.size);
    if (!sample.inside) continue;
    for (int i = 0; i < Count; ++i) {
      if (first + i == sample.low) weights.values[i] += (Real(1) - sample.fraction) * share;
      if (first + i == sample.low + 1) weights.values[i] += sample.fraction * share;
    }
  }
  return weights;
}

// In what follows, plane(y, x) reads one pixel of the RoI's image, as a Real or a vector of them.

template <class Real, class Plane>
OPKILN_HOST_DEVICE inline auto interpolate(Plane plane, Sample<Real> y, Sample<Real> x) {
  const Real top = Real(1) - y.fraction;
  const Real left = Real(1) - x.fraction;
  return plane(y.low, x.low) * (top * left) + plane(y.low, x.high) * (top * x.fraction) +
         plane(y.high, x.low) * (y.fraction * left) +
         plane(y.high, x.high) * (y.fraction * x.fraction);
}

// A bin of roi_align or ps_roi_align.
template <class Real, class Plane>
OPKILN_HOST_DEVICE inline auto sampled_mean(Plane plane, Roi<Real> roi, int bin_y, int bin_x) {
  const Range rows = samples_near(roi.y, bin_y, Range{0, roi.y.size});
  const Range columns = samples_near(roi.x, bin_x, Range{0, roi.x.size});
  decltype(plane(0, 0)) sum = {};
  for (int row = rows.begin; row < rows.end; ++row) {
    const Sample<Real> y = sample_at(sample_position(roi.y, bin_y, row), roi.y.size);
    for (int column = columns.begin; column < columns.end; ++column) {
      const Sample<Real> x = sample_at(sample_position(roi.x, bin_x, column), roi.x.size);
      if (y.inside && x.inside) sum = sum + interpolate(plane, y, x);
    }
  }
  return sum * (Real(1) / larger(Real(roi.y.samples) * Real(roi.x.samples), Real(1)));
}

OPKILN_HOST_DEVICE inline int area_of(Range rows, Range columns) {
  return larger(rows.end - rows.begin, 0) * larger(columns.end - columns.begin, 0);
}

// A bin of ps_roi_pool.
template <class Real, class Plane>
OPKILN_HOST_DEVICE inline Real window_mean(Plane plane, Range rows, Range columns) {
  Real sum = 0;
  for (int y = rows.begin; y < rows.end; ++y) {
    for (int x = columns.begin; x < columns.end; ++x) sum += plane(y, x);
  }
  return sum / Real(larger(area_of(rows, columns), 1));
}

template <class Real>
struct Maximum {
  Real value;
  int index;  // y * width + x, or -1.
};

// What a bin of roi_pool holds until a pixel exceeds it: the lowest float, or 0 if it is empty.
OPKILN_HOST_DEVICE inline float initial_maximum(Range rows, Range columns) {
  return area_of(rows, columns) > 0 ? -3.402823466e+38F : 0.0F;
}

// A bin of roi_pool. The first of equal pixels wins, and NaN never does.
template <class Real, class Plane>
OPKILN_HOST_DEVICE inline Maximum<Real> window_maximum(Plane plane, Range rows, Range columns,
                                                       int width) {
  Maximum<Real> best = {initial_maximum(rows, columns), -1};
  for (int y = rows.begin; y < rows.end; ++y) {
    for (int x = columns.begin; x < columns.end; ++x) {
      const Real value = plane(y, x);
      best.index = value > best.value ? y * width + x : best.index;
      best.value = larger(value, best.value);
    }
  }
  return best;
}

// A bin of any of the four ops. Only roi_pool has an index.
template <class Real, class Plane>
OPKILN_HOST_DEVICE inline Maximum<Real> pool_bin(RoiKind kind, Plane plane, Roi<Real> roi,
                                                 int bin_y, int bin_x) {
  if (is_sampled(kind)) return {sampled_mean(plane, roi, bin_y, bin_x), -1};
  const Range rows = window_of(roi.y, bin_y);
  const Range columns = window_of(roi.x, bin_x);
  if (kind == RoiKind::kPsPool) return {window_mean<Real>(plane, rows, columns), -1};
  return window_maximum<Real>(plane, rows, columns, roi.x.size);
}

}  // namespace ops
}  // namespace opkiln
