// One worker owns each part of the gradient and adds the RoIs into it in the plan's order, so the
// bits don't depend on the threads. A part is summed in float or better, and rounded once.
#include <algorithm>

#include "kernels/cpu/float_rows.h"
#include "kernels/cpu/fresh_pages.h"
#include "kernels/cpu/transpose.h"
#include "ops/roi/roi_channels.h"
#include "ops/roi/roi_plan.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using cpu::OPKILN_SIMD::copy_transposed;
using cpu::OPKILN_SIMD::prefetch;

// Some rows of one image in a group of channels, channels-last.
struct Band {
  float* sums;
  Range rows;
  int64_t width;
};

void spread_group(Band band, const Channels& gradient, Items<Tap<float>> rows,
                  Items<Tap<float>> columns) {
  for (const Tap<float> row : rows) {
    if (row.pixel < band.rows.begin || row.pixel >= band.rows.end) continue;
    float* sums = band.sums + (row.pixel - band.rows.begin) * band.width * kGroup;
    const Channels share = add_weighted({}, gradient, row.weight);
    for (const Tap<float> column : columns) {
      float* pixel = sums + column.pixel * kGroup;
      store_channels(pixel, add_weighted(load_channels(pixel), share, column.weight));
    }
  }
}

// `gradients` are one RoI's, in `channels` channels.
template <class T>
void add_to_band(const RoiArgs& args, const RoiTaps<float>& taps, const T* gradients,
                 int64_t channels, Band band) {
  alignas(64) float staged[kStagedBins * kGroup];
  const int64_t bins = args.bins();
  int bin_y = 0;
  int bin_x = 0;
  for (int64_t first = 0; first < bins; first += kStagedBins) {
    const int64_t count = std::min<int64_t>(bins - first, kStagedBins);
    if (channels < kGroup) std::fill_n(staged, count * kGroup, 0.0F);
    copy_transposed(gradients + first, bins, staged, kGroup, channels, count);
    for (int64_t at = 0; at < count * kGroup; at += kGroup) {
      spread_group(band, load_channels(staged + at), taps.y[bin_y], taps.x[bin_x]);
      if (++bin_x == args.pooled_width) bin_x = 0, ++bin_y;
    }
  }
}

// Only for roi_align.
template <class T>
Status sum_in_bands(const RoiArgs& args, const RoiPlan<float>& plan, Context& context) {
  constexpr int64_t kBandPixels = 1 << 16;  // 4 MB.
  constexpr int64_t kFewestRows = 16;
  const int64_t all_channels = args.features.size(1);
  const int64_t height = args.features.size(2);
  const int64_t width = args.features.size(3);
  const int64_t groups = ceil_div(all_channels, kGroup);
  const int64_t planes = args.features.size(0) * groups;
  // A RoI is unpacked for each band that it touches, so there are as few as feed the workers.
  const int64_t rows_for_workers =
      std::max(ceil_div(height, ceil_div(2 * int64_t{context.threads()}, planes)), kFewestRows);
  const int64_t band_rows = std::min({ceil_div(kBandPixels, width), rows_for_workers, height});
  const int64_t bands = ceil_div(height, band_rows);
  const int64_t band_size = band_rows * width * kGroup;
  float* sums = nullptr;
  OPKILN_TRY(
      context.scratch(sums, band_size * std::min<int64_t>(context.threads(), planes * bands)));
  cpu::FreshPages(args.features).map_all(context);
  context.parallel_for(planes * bands, [&](int64_t task, int worker) {
    const int64_t image = task / bands / groups;
    const int64_t first = task / bands % groups * kGroup;
    const int64_t channels = std::min<int64_t>(all_channels - first, kGroup);
    const int64_t top = task % bands * band_rows;
    const Range rows = {static_cast<int>(top), static_cast<int>(std::min(top + band_rows, height))};
    const Band band = {sums + worker * band_size, rows, width};
    std::fill_n(band.sums, band_size, 0.0F);
    RoiTaps<float> taps = plan.taps_for(worker);
    for (const PlannedRoi<float>& roi : plan.of_image(image)) {
      if (roi.rows.begin >= rows.end) break;
      if (roi.rows.end <= rows.begin) continue;
      const T* gradients = args.pooled.as<T>() + (roi.row * all_channels + first) * args.bins();
      prefetch(gradients, 0, std::min<int64_t>(channels * args.bins() * sizeof(T), 4096));
      taps.y.fill(args.kind, roi.y, {0, static_cast<int>(args.pooled_height)}, TapUse::kBackward);
      taps.x.fill(args.kind, roi.x, {0, static_cast<int>(args.pooled_width)}, TapUse::kBackward);
      add_to_band(args, taps, gradients, channels, band);
    }
    for (int64_t y = rows.begin; y < rows.end; ++y) {
      T* target = args.features.as<T>() + ((image * all_channels + first) * height + y) * width;
      copy_transposed(band.sums + (y - top) * width * kGroup, kGroup, target, height * width, width,
                      channels);
    }
  });
  return Status::success();
}

// The sums of every `step`-th channel of an image from `first`, `stride` apart.
template <class Real>
struct Planes {
  Real* sums;
  int64_t stride;
  int64_t first;
  int64_t step;
  int64_t count;
};

template <class T, class Real>
void add_maxima(const RoiArgs& args, Items<PlannedRoi<Real>> rois, Planes<Real> planes) {
  constexpr int kRoisAhead = 4;
  const auto pixels = static_cast<uint32_t>(args.features.size(2) * args.features.size(3));
  const int64_t bins = args.bins();
  const int64_t ahead = std::min<int64_t>(planes.count * bins, 256);
  const auto start_of = [&](const PlannedRoi<Real>& roi) {
    return (roi.row * args.features.size(1) + planes.first) * bins;
  };
  for (const PlannedRoi<Real>& roi : rois) {
    if (rois.end() - &roi > kRoisAhead) {
      const int64_t later = start_of((&roi)[kRoisAhead]);
      prefetch(args.pooled.as<T>() + later, 0, ahead * sizeof(T));
      prefetch(args.argmax.as<int32_t>() + later, 0, ahead * sizeof(int32_t));
    }
    const T* gradients = args.pooled.as<T>() + start_of(roi);
    const uint32_t* argmax = args.argmax.as<uint32_t>() + start_of(roi);
    for (int64_t plane = 0; plane < planes.count; ++plane, gradients += bins, argmax += bins) {
      Real* sums = planes.sums + plane * planes.stride;
      for (int64_t bin = 0; bin < bins; ++bin) {
        if (argmax[bin] < pixels) sums[argmax[bin]] += gradients[bin];
      }
    }
  }
}

template <class T, class Real>
void add_means(const RoiArgs& args, Items<PlannedRoi<Real>> rois, RoiTaps<Real> taps,
               Planes<Real> planes) {
  Range rows = {0, static_cast<int>(args.pooled_height)};
  Range columns = {0, static_cast<int>(args.pooled_width)};
  if (is_position_sensitive(args.kind)) {
    const auto y = static_cast<int>(planes.first / columns.end % rows.end);
    const auto x = static_cast<int>(planes.first % columns.end);
    rows = {y, y + 1};
    columns = {x, x + 1};
  }
  const int64_t width = args.features.size(3);
  for (const PlannedRoi<Real>& roi : rois) {
    taps.y.fill(args.kind, roi.y, rows, TapUse::kBackward);
    taps.x.fill(args.kind, roi.x, columns, TapUse::kBackward);
    for (int64_t plane = 0; plane < planes.count; ++plane) {
      const int64_t channel = planes.first + plane * planes.step;
      const T* gradient = args.pooled.as<T>() +
                          (roi.row * args.features.size(1) + channel) * args.bins_per_channel();
      for (int y = rows.begin; y < rows.end; ++y) {
        for (int x = columns.begin; x < columns.end; ++x, ++gradient) {
          for (const Tap<Real> row : taps.y[y]) {
            Real* sums = planes.sums + plane * planes.stride + row.pixel * width;
            const Real share = *gradient * row.weight;
            for (const Tap<Real> column : taps.x[x]) {
              sums[column.pixel] = add_weighted(sums[column.pixel], share, column.weight);
            }
          }
        }
      }
    }
  }
}

template <class T>
void store_rounded(const float* sums, T* target, int64_t count) {
  int64_t index = 0;
  for (; index + simd::kLanes <= count; index += simd::kLanes) {
    simd::store(target + index, simd::load(sums + index));
  }
  for (; index < count; ++index) target[index] = T(sums[index]);
}

template <class T, class Real>
Status sum_in_planes(const RoiArgs& args, const RoiPlan<Real>& plan, Context& context) {
  constexpr bool kInPlace = std::is_same_v<T, Real>;
  constexpr int64_t kCachedPixels = 1 << 17;
  const int64_t channels = args.features.size(1);
  const int64_t pixels = args.features.size(2) * args.features.size(3);
  // The planes of a task share their geometry, so in a position-sensitive op they serve one bin.
  const int64_t step = is_position_sensitive(args.kind) ? args.bins() : 1;
  const int64_t alike = channels / step;
  const int64_t sets = args.features.size(0) * step;
  const int64_t for_workers = ceil_div(alike, ceil_div(4 * int64_t{context.threads()}, sets));
  const int64_t at_once = std::min(ceil_div(kCachedPixels, pixels), for_workers);
  const int64_t passes = ceil_div(alike, at_once);
  Real* spare = nullptr;
  if (!kInPlace) {
    const int64_t workers = std::min<int64_t>(context.threads(), sets * passes);
    OPKILN_TRY(context.scratch(spare, at_once * pixels * workers));
  }
  const cpu::FreshPages pages(args.features);
  context.parallel_for(sets * passes, [&](int64_t task, int worker) {
    const int64_t image = task / passes / step;
    const int64_t done = task % passes * at_once;
    const int64_t first = task / passes % step + done * step;
    const int64_t start = (image * channels + first) * pixels;
    T* target = args.features.as<T>() + start;
    Planes<Real> planes = {nullptr, pixels, first, step, std::min(alike - done, at_once)};
    if constexpr (kInPlace) {
      planes.sums = target;
      planes.stride = step * pixels;
    } else {
      planes.sums = spare + worker * at_once * pixels;
    }
    for (int64_t plane = 0; plane < planes.count; ++plane) {
      pages.map(start + plane * step * pixels, pixels);
      std::fill_n(planes.sums + plane * planes.stride, pixels, Real(0));
    }
    if (args.kind == RoiKind::kPool) {
      add_maxima<T>(args, plan.of_image(image), planes);
    } else {
      add_means<T>(args, plan.of_image(image), plan.taps_for(worker), planes);
    }
    if constexpr (!kInPlace) {
      for (int64_t plane = 0; plane < planes.count; ++plane) {
        store_rounded(planes.sums + plane * pixels, target + plane * step * pixels, pixels);
      }
    }
  });
  return Status::success();
}

template <class T>
Status backward(const RoiArgs& args, Context& context) {
  RoiPlan<RealFor<T>> plan;
  OPKILN_TRY(plan.make(args, context));
  if constexpr (!std::is_same_v<T, double>) {
    if (args.kind == RoiKind::kAlign && args.features.size(1) >= kFewestChannels) {
      return sum_in_bands<T>(args, plan, context);
    }
  }
  return sum_in_planes<T>(args, plan, context);
}

}  // namespace

template <RoiKind Kind>
Status roi_backward(const RoiArgsOf<Kind>& args, Context& context) {
  OPKILN_TRY(check_images(args));
  if (args.features.numel() == 0) return Status::success();
  return visit_real(args.features.dtype,
                    [&](auto zero) { return backward<decltype(zero)>(args, context); });
}

template Status roi_backward(const RoiAlignArgs&, Context&);
template Status roi_backward(const RoiPoolArgs&, Context&);
template Status roi_backward(const PsRoiAlignArgs&, Context&);
template Status roi_backward(const PsRoiPoolArgs&, Context&);

}  // namespace opkiln::ops::OPKILN_SIMD
