// The backward kernels gather: each pixel has one owner, which adds its terms in the order of the
// RoIs. So they need no atomics, and give the same bits on every run.
#pragma METAL fp contract(off)

#include "kernels/metal/tensors.metal.h"
// After Metal's library, whose functions they call.
#include "ops/roi/pyramid.h"
#include "ops/roi/roi_math.h"
#include "ops/roi/roi_tiles.h"

using namespace opkiln;
using namespace opkiln::ops;
using namespace opkiln::roi_tiles;

#define OPKILN_ROI_PARAMETERS                                                                  \
  device const void *rows, constant ulong &dtypes, constant float &spatial_scale,              \
      constant int2 &kind_and_count, constant int2 &images_and_channels, constant int2 &sides, \
      constant int2 &pooled_sides, constant int2 &sampling
#define OPKILN_ROIS                                                                                \
  make_rois(rows, dtypes, spatial_scale, kind_and_count, images_and_channels, sides, pooled_sides, \
            sampling)

#define OPKILN_STRIDE_PARAMETERS                                                         \
  constant long &image_stride, constant long &channel_stride, constant long &row_stride, \
      constant long &column_stride
#define OPKILN_STRIDES image_stride, channel_stride, row_stride, column_stride

struct Rois {
  device const void* rows;
  DType row_dtype;
  DType dtype;  // Of the features and of the bins.
  int count;
  int channels;
  RoiSettings<float> settings;

  float field(long at) const {
    return is_float(row_dtype) ? load_float(rows, row_dtype, at)
                               : static_cast<float>(load_integer(rows, row_dtype, at));
  }

  Roi<float> operator[](long row) const {
    return make_roi(settings, field(5 * row), field(5 * row + 1), field(5 * row + 2),
                    field(5 * row + 3), field(5 * row + 4));
  }

  int bins_per_channel() const {
    return is_position_sensitive(settings.kind) ? 1
                                                : settings.pooled_height * settings.pooled_width;
  }

  long first_bin(long row, int channel) const {
    return (row * channels + channel) * bins_per_channel();
  }
};

inline Rois make_rois(device const void* rows, ulong dtypes, float spatial_scale,
                      int2 kind_and_count, int2 images_and_channels, int2 sides, int2 pooled_sides,
                      int2 sampling) {
  const RoiSettings<float> settings = {static_cast<RoiKind>(kind_and_count.x),
                                       spatial_scale,
                                       images_and_channels.x,
                                       sides.x,
                                       sides.y,
                                       pooled_sides.x,
                                       pooled_sides.y,
                                       sampling.x,
                                       sampling.y != 0};
  return {
      rows,    dtype_at(dtypes, 0), dtype_at(dtypes, 1), kind_and_count.y, images_and_channels.y,
      settings};
}

struct Plane {
  Floats features;
  long first;
  long row_stride;
  long column_stride;

  float operator()(int y, int x) const {
    return features[first + y * row_stride + x * column_stride];
  }
};

// Element `index` of the output.
inline Maximum<float> bin_at(uint index, Rois rois, device const void* features, long image_stride,
                             long channel_stride, long row_stride, long column_stride) {
  const RoiSettings<float> settings = rois.settings;
  const uint row_and_channel = index / rois.bins_per_channel();
  const Roi<float> roi = rois[row_and_channel / rois.channels];
  const long first = roi.image * image_stride + row_and_channel % rois.channels * channel_stride;
  const Plane plane = {{features, rois.dtype}, first, row_stride, column_stride};
  const int bin_y = index / settings.pooled_width % settings.pooled_height;
  return pool_bin(settings.kind, plane, roi, bin_y, index % settings.pooled_width);
}

kernel void roi_forward(device const void* features, device void* pooled, constant uint& count,
                        OPKILN_STRIDE_PARAMETERS, OPKILN_ROI_PARAMETERS,
                        uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  const Maximum<float> bin = bin_at(index, OPKILN_ROIS, features, OPKILN_STRIDES);
  store_float(pooled, dtype_at(dtypes, 1), index, bin.value);
}

kernel void roi_pool_forward(device const void* features, device void* pooled, device int* argmax,
                             constant uint& count, OPKILN_STRIDE_PARAMETERS, OPKILN_ROI_PARAMETERS,
                             uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  const Maximum<float> bin = bin_at(index, OPKILN_ROIS, features, OPKILN_STRIDES);
  store_float(pooled, dtype_at(dtypes, 1), index, bin.value);
  argmax[index] = bin.index;
}

// Writes the rows of one of the features. The first also writes the zeros of those that have none.
// `levels` is its index, then the pyramid's integers.
kernel void roi_level_forward(device const void* features, device void* pooled,
                              constant uint& count, OPKILN_STRIDE_PARAMETERS,
                              constant short4& levels, constant float2& canonical,
                              OPKILN_ROI_PARAMETERS, uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  const Rois rois = OPKILN_ROIS;
  const Pyramid pyramid = {levels.y, levels.z, levels.w, canonical.x, canonical.y};
  const long box = 5 * static_cast<long>(index / rois.bins_per_channel() / rois.channels);
  const int level = pyramid.index_of(rois.field(box + 3) - rois.field(box + 1),
                                     rois.field(box + 4) - rois.field(box + 2));
  if (max(level, 0) != levels.x) return;
  const float value = level < 0 ? 0.0F : bin_at(index, rois, features, OPKILN_STRIDES).value;
  store_float(pooled, rois.dtype, index, value);
}

inline bool overlap(Range a, Range b) { return a.begin < b.end && b.begin < a.end; }

// Bit i is set if RoI `first + i` reads some of these pixels.
inline uint rois_near(Rois rois, int first, uint lane, int image, Range rows, Range columns) {
  const RoiSettings<float> settings = rois.settings;
  bool is_near = false;
  if (first + static_cast<int>(lane) < rois.count) {
    const Roi<float> roi = rois[first + lane];
    is_near = roi.image == image &&
              overlap(rows, extent_of(settings.kind, roi.y, Range{0, settings.pooled_height})) &&
              overlap(columns, extent_of(settings.kind, roi.x, Range{0, settings.pooled_width}));
  }
  return simd_or(is_near ? 1U << lane : 0U);
}

struct ChannelSums {
  float values[kChannels];
};

// Adds what pixel (y, x) of a few channels takes from one RoI. The channels share its weights.
inline void gather(thread ChannelSums& sums, Rois rois, Floats gradients, int row,
                   int first_channel, int y, int x) {
  const RoiSettings<float> settings = rois.settings;
  const Roi<float> roi = rois[row];
  const Range bin_rows = bins_near(roi.y, settings.pooled_height, Range{y, y + 1});
  const Range bin_columns = bins_near(roi.x, settings.pooled_width, Range{x, x + 1});
  for (int bin_y = bin_rows.begin; bin_y < bin_rows.end; ++bin_y) {
    const float row_weight = pixel_weights<1>(settings.kind, roi.y, bin_y, y).values[0];
    if (row_weight == 0) continue;
    for (int bin_x = bin_columns.begin; bin_x < bin_columns.end; ++bin_x) {
      const float weight = pixel_weights<1>(settings.kind, roi.x, bin_x, x).values[0];
      if (weight == 0) continue;
      const int bin = bin_y * settings.pooled_width + bin_x;
      const bool is_shared = !is_position_sensitive(settings.kind);
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        const int channel = first_channel + i;
        const bool serves =
            is_shared || channel % (settings.pooled_height * settings.pooled_width) == bin;
        if (channel >= rois.channels || !serves) continue;
        const long at = rois.first_bin(row, channel) + (is_shared ? bin : 0);
        sums.values[i] += gradients[at] * row_weight * weight;
      }
    }
  }
}

// For the ops that take means. The grid is tiles of pixels, by runs of channels, by images.
kernel void roi_backward(device const void* grad_output, device void* grad_input,
                         OPKILN_ROI_PARAMETERS, uint3 group [[threadgroup_position_in_grid]],
                         uint lane [[thread_index_in_simdgroup]]) {
  const Rois rois = OPKILN_ROIS;
  const int height = rois.settings.height;
  const int width = rois.settings.width;
  const int tiles_across = (width + kColumns - 1) / kColumns;
  const int top = group.x / tiles_across * kRows;
  const int left = group.x % tiles_across * kColumns;
  const int y = top + lane / kColumns;
  const int x = left + lane % kColumns;
  const int first_channel = group.y * kChannels;
  const bool is_inside = y < height && x < width;
  const Floats gradients = {grad_output, rois.dtype};
  ChannelSums sums = {};
  for (int first = 0; first < rois.count; first += tiles::kLanes) {
    uint nearby = rois_near(rois, first, lane, group.z, Range{top, top + kRows},
                            Range{left, left + kColumns});
    for (; is_inside && nearby != 0; nearby &= nearby - 1) {
      gather(sums, rois, gradients, first + ctz(nearby), first_channel, y, x);
    }
  }
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    if (!is_inside || first_channel + i >= rois.channels) continue;
    const long plane = static_cast<long>(group.z) * rois.channels + first_channel + i;
    store_float(grad_input, rois.dtype, (plane * height + y) * width + x, sums.values[i]);
  }
}

// The lanes read 32 bins at a time, and hand each one that points into the band to the lane that
// owns its pixel. The grid is bands, by channels, by images.
kernel void roi_pool_backward(device const void* grad_output, device const int* argmax,
                              device void* grad_input, OPKILN_ROI_PARAMETERS,
                              uint3 group [[threadgroup_position_in_grid]],
                              uint lane [[thread_index_in_simdgroup]]) {
  threadgroup float sums[kBandPixels];
  const Rois rois = OPKILN_ROIS;
  const int pixels = rois.settings.height * rois.settings.width;
  const int begin = group.x * kBandPixels;
  const int end = min(begin + kBandPixels, pixels);
  const int bins = rois.bins_per_channel();
  for (int at = lane; at < end - begin; at += tiles::kLanes) sums[at] = 0;

  for (int first = 0; first < rois.count; first += tiles::kLanes) {
    const int own_row = first + lane;
    const bool is_here = own_row < rois.count && rois[own_row].image == static_cast<int>(group.z);
    for (uint here = simd_or(is_here ? 1U << lane : 0U); here != 0; here &= here - 1) {
      const long first_bin = rois.first_bin(first + ctz(here), group.y);
      for (int run = 0; run < bins; run += tiles::kLanes) {
        const int bin = run + lane;
        const int pixel = bin < bins ? argmax[first_bin + bin] : -1;
        const bool hits = pixel >= begin && pixel < end;
        for (uint hit = simd_or(hits ? 1U << lane : 0U); hit != 0; hit &= hit - 1) {
          const uint at = simd_shuffle(pixel, static_cast<ushort>(ctz(hit))) - begin;
          if (at % tiles::kLanes != lane) continue;
          sums[at] += load_float(grad_output, rois.dtype, first_bin + run + ctz(hit));
        }
      }
    }
  }

  const long plane = (static_cast<long>(group.z) * rois.channels + group.y) * pixels;
  for (int at = lane; at < end - begin; at += tiles::kLanes) {
    store_float(grad_input, rois.dtype, plane + begin + at, sums[at]);
  }
}
