// What the three tuned kernels share. Each samples a strip of channels at a time, since those have
// one geometry, and multiplies the samples while they are in the cache. So the matrix of all
// samples, which is KH * KW times the input, never exists.
#pragma once

#include <cstdint>

#include "kernels/cpu/strip_gemm.h"
#include "opkiln/simd.h"
#include "ops/deform_conv2d/deform_conv2d.h"

namespace opkiln::ops::OPKILN_SIMD::deform {

using cpu::OPKILN_SIMD::strip::kDepth;
using cpu::OPKILN_SIMD::strip::kRows;
using cpu::OPKILN_SIMD::strip::kVectors;
using cpu::OPKILN_SIMD::strip::kWidth;
using cpu::OPKILN_SIMD::strip::multiply;

inline constexpr int kBlock = 48;  // The pixels that share a panel.

// At most kWidth channels, of one group and one offset group.
struct Strip {
  int64_t first;
  int64_t count;
};

// A point that is sampled.
struct Point {
  int32_t corner;  // The top left one, in a plane with its border.
  float down;
  float across;
  float mask;
};

// The input as planes of strips, with a border of zeros that spares every test of a corner.
class Sampler : public DeformConv {
 public:
  explicit Sampler(const DeformConvArgs& args)
      : DeformConv(args),
        padded_pixels(round_up(pixels, kBlock)),
        row_floats((width + 2) * kWidth),
        plane_floats((height + 3) * row_floats) {}

  Status prepare(Context& context);

  // The strip that starts at this channel, which must be the first of a group or an offset group.
  int64_t strip_at(int64_t channel) const;

  const float* plane(int64_t image, int64_t strip) const {
    return planes_ + (image * strip_count + strip) * plane_floats;
  }

  // Where a plane has the first pixel of one of the input's rows.
  int64_t row_start(int64_t row) const { return (row + 1) * row_floats + kWidth; }

  // Those past the last pixel read zeros.
  const Point* points(int64_t field) const { return points_ + field * padded_pixels; }

  // Writes kWidth values to each of `count` rows of `target`, for the pixels from `first`.
  void sample(int64_t image, int64_t strip, int64_t tap, int64_t first, int64_t count,
              float* target, int64_t target_stride) const;

  int64_t padded_pixels;
  int64_t row_floats;
  int64_t plane_floats;
  Strip* strips = nullptr;
  int64_t strip_count = 0;

 private:
  Status cut_strips(Context& context);
  void fill_plane(int64_t image, int64_t strip) const;
  void fill_points(int64_t field) const;

  float* planes_ = nullptr;
  Point* points_ = nullptr;
};

}  // namespace opkiln::ops::OPKILN_SIMD::deform
