// roi_align and roi_pool read a group of channels at a time: in place from channels-last, and from
// NCHW through a transposed copy of the rows that the RoIs touch, when they read enough to repay
// it. Everything else goes one channel at a time.
#include <algorithm>

#include "kernels/cpu/fresh_pages.h"
#include "kernels/cpu/transpose.h"
#include "ops/roi/multi_scale.h"
#include "ops/roi/roi_channels.h"
#include "ops/roi/roi_plan.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using cpu::OPKILN_SIMD::copy_transposed;

template <class Real, class Plane>
OPKILN_ALWAYS_INLINE auto weighted_sum(const Plane& plane, Items<Tap<Real>> rows,
                                       Items<Tap<Real>> columns) {
  using Value = decltype(plane(0, 0));
  Value sum = {};
  // Two samples each way, as nearly every detector has. The columns then stay in registers.
  if (columns.size() == 4) {
    for (const Tap<Real> row : rows) {
      Value line = {};
      OPKILN_UNROLL
      for (int i = 0; i < 4; ++i) {
        line =
            add_weighted(line, plane(row.pixel, columns.first[i].pixel), columns.first[i].weight);
      }
      sum = add_weighted(sum, line, row.weight);
    }
    return sum;
  }
  for (const Tap<Real> row : rows) {
    Value line = {};
    for (const Tap<Real> column : columns) {
      line = add_weighted(line, plane(row.pixel, column.pixel), column.weight);
    }
    sum = add_weighted(sum, line, row.weight);
  }
  return sum;
}

// A group of channels that are next to each other in memory.
template <class T>
struct GroupPlane {
  const T* first;
  int64_t row_stride;
  int64_t column_stride;

  Channels operator()(int y, int x) const {
    return load_channels(first + y * row_stride + x * column_stride);
  }
};

// As window_maximum.
template <class T>
OPKILN_ALWAYS_INLINE void store_maximum(const GroupPlane<T>& plane, Range rows, Range columns,
                                        int width, float* values, int32_t* indices) {
  Channels best;
  simd::I32 where[kGroupVectors];
  std::fill_n(best.parts, kGroupVectors, simd::splat(initial_maximum(rows, columns)));
  std::fill_n(where, kGroupVectors, simd::splat(-1));
  for (int y = rows.begin; y < rows.end; ++y) {
    simd::I32 index = simd::splat(y * width + columns.begin);
    for (int x = columns.begin; x < columns.end; ++x, index += 1) {
      const Channels pixel = plane(y, x);
      OPKILN_UNROLL
      for (int i = 0; i < kGroupVectors; ++i) {
        where[i] = pixel.parts[i] > best.parts[i] ? index : where[i];
        best.parts[i] = simd::max(pixel.parts[i], best.parts[i]);
      }
    }
  }
  store_channels(values, best);
  for (int i = 0; i < kGroupVectors; ++i) simd::store(indices + i * simd::kLanes, where[i]);
}

template <class Real>
void fill_taps(const RoiArgs& args, const Roi<Real>& roi, Range rows, Range columns,
               RoiTaps<Real>& taps) {
  if (!is_sampled(args.kind)) return;
  taps.y.fill(args.kind, roi.y, rows, TapUse::kForward);
  taps.x.fill(args.kind, roi.x, columns, TapUse::kForward);
}

Range all_of(int64_t bins) { return {0, static_cast<int>(bins)}; }

// Writes one RoI's bins in `channels` channels from `first_channel`, which `plane` holds.
template <class T, class Stored>
void pool_group(const RoiArgs& args, const PlannedRoi<float>& roi, const RoiTaps<float>& taps,
                const GroupPlane<Stored> plane, int64_t first_channel, int64_t channels) {
  alignas(64) float values[kStagedBins * kGroup];
  alignas(64) int32_t indices[kStagedBins * kGroup];
  const int64_t bins = args.bins();
  const int64_t start = (roi.row * args.features.size(1) + first_channel) * bins;
  const bool is_pool = args.kind == RoiKind::kPool;
  int bin_y = 0;
  int bin_x = 0;
  for (int64_t first = 0; first < bins; first += kStagedBins) {
    const int64_t count = std::min<int64_t>(bins - first, kStagedBins);
    for (int64_t at = 0; at < count * kGroup; at += kGroup) {
      if (is_pool) {
        store_maximum(plane, window_of(roi.y, bin_y), window_of(roi.x, bin_x), roi.x.size,
                      values + at, indices + at);
      } else {
        store_channels(values + at, weighted_sum(plane, taps.y[bin_y], taps.x[bin_x]));
      }
      if (++bin_x == args.pooled_width) bin_x = 0, ++bin_y;
    }
    copy_transposed(values, kGroup, args.pooled.as<T>() + start + first, bins, count, channels);
    if (!is_pool) continue;
    copy_transposed(indices, kGroup, args.argmax.as<int32_t>() + start + first, bins, count,
                    channels);
  }
}

// Calls body(part, run of RoIs, worker) for each of `parts` parts of a RoI's work. The runs are as
// long as still feeds every worker.
template <class Real, class Body>
void for_each_run(const RoiPlan<Real>& plan, int64_t parts, Context& context, const Body& body) {
  const Items<PlannedRoi<Real>> rois = plan.all();
  const int64_t wanted = context.threads() > 1 ? 8 * int64_t{context.threads()} : 1;
  const int64_t runs = std::min(ceil_div(wanted, parts), rois.size());
  context.parallel_for(parts * runs, [&](int64_t task, int worker) {
    const auto start_of = [&](int64_t run) { return rois.begin() + run * rois.size() / runs; };
    body(task / runs, Items<PlannedRoi<Real>>{start_of(task % runs), start_of(task % runs + 1)},
         worker);
  });
}

template <class T>
void pool_in_place(const RoiArgs& args, const RoiPlan<float>& plan, Context& context) {
  const TensorView& features = args.features;
  const int64_t channels = features.size(1);
  for_each_run(plan, 1, context, [&](int64_t /*part*/, auto run, int worker) {
    RoiTaps<float> taps = plan.taps_for(worker);
    for (const PlannedRoi<float>& roi : run) {
      fill_taps(args, roi, all_of(args.pooled_height), all_of(args.pooled_width), taps);
      for (int64_t next = 0; next < channels; next += kGroup) {
        const int64_t first = std::min(next, channels - kGroup);
        const GroupPlane<T> plane = {plane_of<T>(features, roi.image, first).first,
                                     features.stride(2), features.stride(3)};
        pool_group<T>(args, roi, taps, plane, first, kGroup);
      }
    }
  });
}

template <class T>
Status pool_through_copy(const RoiArgs& args, const RoiPlan<float>& plan, Context& context) {
  const TensorView& features = args.features;
  const int64_t width = features.size(3);
  const int64_t copy_size = features.size(2) * width * kGroup;
  float* copies = nullptr;
  OPKILN_TRY(context.scratch(copies, copy_size * context.threads()));
  const int64_t groups = ceil_div(features.size(1), kGroup);
  for_each_run(plan, groups, context, [&](int64_t group, auto run, int worker) {
    const int64_t first = group * kGroup;
    const int64_t channels = std::min<int64_t>(features.size(1) - first, kGroup);
    float* copy = copies + worker * copy_size;
    RoiTaps<float> taps = plan.taps_for(worker);
    int image = -1;
    int copied = 0;
    for (const PlannedRoi<float>& roi : run) {
      if (roi.image != image) copied = 0;
      image = roi.image;
      // Each row is copied just before its first use, which then finds it in the cache.
      for (copied = std::max(copied, roi.rows.begin); copied < roi.rows.end; ++copied) {
        float* row = copy + copied * width * kGroup;
        if (channels < kGroup) std::fill_n(row, width * kGroup, 0.0F);
        copy_transposed(plane_of<T>(features, image, first).first + copied * features.stride(2),
                        features.stride(1), row, kGroup, channels, width);
      }
      fill_taps(args, roi, all_of(args.pooled_height), all_of(args.pooled_width), taps);
      pool_group<T>(args, roi, taps, GroupPlane<float>{copy, width * kGroup, kGroup}, first,
                    channels);
    }
  });
  return Status::success();
}

// Writes the bins `rows` x `columns` of one RoI, in every `step`-th channel from `first_channel`.
template <class T, class Real>
void pool_planes(const RoiArgs& args, const PlannedRoi<Real>& roi, RoiTaps<Real>& taps, Range rows,
                 Range columns, int64_t first_channel, int64_t step) {
  fill_taps(args, roi, rows, columns, taps);
  const int64_t channels = args.features.size(1);
  for (int64_t channel = first_channel; channel < channels; channel += step) {
    const StridedPlane<T> plane = plane_of<T>(args.features, roi.image, channel);
    int64_t index = (roi.row * channels + channel) * args.bins_per_channel();
    for (int y = rows.begin; y < rows.end; ++y) {
      for (int x = columns.begin; x < columns.end; ++x, ++index) {
        if (is_sampled(args.kind)) {
          args.pooled.as<T>()[index] = T(weighted_sum(plane, taps.y[y], taps.x[x]));
          continue;
        }
        const Maximum<Real> bin = pool_bin<Real>(args.kind, plane, roi, y, x);
        args.pooled.as<T>()[index] = T(bin.value);
        if (args.kind == RoiKind::kPool) args.argmax.as<int32_t>()[index] = bin.index;
      }
    }
  }
}

template <class T, class Real>
void pool_channel_by_channel(const RoiArgs& args, const RoiPlan<Real>& plan, Context& context) {
  // A position-sensitive op takes a bin at a time, and so keeps to a few planes.
  const bool by_bin = is_position_sensitive(args.kind);
  const int64_t parts = by_bin ? args.bins() : 1;
  for_each_run(plan, parts, context, [&](int64_t part, auto run, int worker) {
    const auto y = static_cast<int>(part / args.pooled_width);
    const auto x = static_cast<int>(part % args.pooled_width);
    const Range rows = by_bin ? Range{y, y + 1} : all_of(args.pooled_height);
    const Range columns = by_bin ? Range{x, x + 1} : all_of(args.pooled_width);
    RoiTaps<Real> taps = plan.taps_for(worker);
    for (const PlannedRoi<Real>& roi : run)
      pool_planes<T>(args, roi, taps, rows, columns, part, parts);
  });
}

bool repays_a_copy(const RoiArgs& args, const RoiPlan<float>& plan) {
  constexpr int64_t kMostPixels = 1 << 21;  // 128 MB for each worker.
  constexpr double kPixelsCopiedForOneRead = 3;
  const TensorView& features = args.features;
  return features.stride(3) == 1 && features.size(1) >= kFewestChannels &&
         features.size(2) * features.size(3) <= kMostPixels &&
         plan.pixels_in_reach() <= kPixelsCopiedForOneRead * plan.reads();
}

template <class T>
Status forward(const RoiArgs& args, Context& context, const Items<int32_t>* chosen = nullptr) {
  RoiPlan<RealFor<T>> plan;
  OPKILN_TRY(plan.make(args, context, chosen));
  if constexpr (!std::is_same_v<T, double>) {
    if (!is_position_sensitive(args.kind)) {
      if (args.features.stride(1) == 1 && args.features.size(1) >= kGroup) {
        pool_in_place<T>(args, plan, context);
        return Status::success();
      }
      if (repays_a_copy(args, plan)) return pool_through_copy<T>(args, plan, context);
    }
  }
  pool_channel_by_channel<T>(args, plan, context);
  return Status::success();
}

Status align_rows(const RoiArgs& args, Items<int32_t> rows, Context& context) {
  return visit_real(args.features.dtype,
                    [&](auto zero) { return forward<decltype(zero)>(args, context, &rows); });
}

}  // namespace

Status multi_scale_roi_align(const MultiScaleArgs& args, Context& context) {
  cpu::FreshPages(args.pooled).map_all(context);
  return align_levels(args, align_rows, context);
}

template <RoiKind Kind>
Status roi_forward(const RoiArgsOf<Kind>& args, Context& context) {
  OPKILN_TRY(check_images(args));
  if (args.pooled.numel() == 0) return Status::success();
  cpu::FreshPages(args.pooled).map_all(context);
  if (Kind == RoiKind::kPool) cpu::FreshPages(args.argmax).map_all(context);
  return visit_real(args.features.dtype,
                    [&](auto zero) { return forward<decltype(zero)>(args, context); });
}

template Status roi_forward(const RoiAlignArgs&, Context&);
template Status roi_forward(const RoiPoolArgs&, Context&);
template Status roi_forward(const PsRoiAlignArgs&, Context&);
template Status roi_forward(const PsRoiPoolArgs&, Context&);

}  // namespace opkiln::ops::OPKILN_SIMD
