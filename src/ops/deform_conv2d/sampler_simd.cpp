#include "ops/deform_conv2d/sampler.h"

#include <algorithm>

#include "kernels/cpu/transpose.h"

namespace opkiln::ops::OPKILN_SIMD::deform {

using simd::F32;
using simd::kLanes;

Status Sampler::prepare(Context& context) {
  OPKILN_TRY(cut_strips(context));
  const int64_t planes = images * strip_count;
  OPKILN_TRY(context.scratch(planes_, planes * plane_floats));
  OPKILN_TRY(context.scratch(points_, fields() * padded_pixels));
  context.parallel_for(planes + fields(), [&](int64_t task, int /*worker*/) {
    if (task >= planes) return fill_points(task - planes);
    fill_plane(task / strip_count, task % strip_count);
  });
  return Status::success();
}

Status Sampler::cut_strips(Context& context) {
  OPKILN_TRY(context.scratch(strips, channels));
  for (int64_t first = 0; first < channels;) {
    const int64_t end = std::min({first + kWidth, round_up(first + 1, group_channels),
                                  round_up(first + 1, offset_channels)});
    strips[strip_count++] = {first, end - first};
    first = end;
  }
  return Status::success();
}

int64_t Sampler::strip_at(int64_t channel) const {
  const auto is_before = [&](const Strip& strip) { return strip.first < channel; };
  return std::partition_point(strips, strips + strip_count, is_before) - strips;
}

void Sampler::fill_plane(int64_t image, int64_t strip) const {
  float* target = planes_ + (image * strip_count + strip) * plane_floats;
  std::fill_n(target, plane_floats, 0.0F);
  const int64_t first = (image * channels + strips[strip].first) * height * width;
  visit_float(args.input.dtype, [&](auto zero) {
    for (int64_t row = 0; row < height; ++row) {
      cpu::OPKILN_SIMD::copy_transposed(args.input.as<decltype(zero)>() + first + row * width,
                                        height * width, target + row_start(row), kWidth,
                                        strips[strip].count, width);
    }
  });
}

void Sampler::fill_points(int64_t field) const {
  Point* target = points_ + field * padded_pixels;
  // A plane has two rows of zeros at its bottom, for the points that miss it.
  const auto nowhere = static_cast<int32_t>((height + 1) * (width + 2));
  for_each_point<float>(field, [&](int64_t pixel, const Bilinear<float>& at, float mask) {
    const auto corner = static_cast<int32_t>((at.top + 1) * (width + 2) + at.left + 1);
    target[pixel] =
        at.is_near ? Point{corner, at.down, at.across, mask} : Point{nowhere, 0, 0, mask};
  });
  std::fill(target + pixels, target + padded_pixels, Point{nowhere, 0, 0, 0});
}

void Sampler::sample(int64_t image, int64_t strip, int64_t tap, int64_t first, int64_t count,
                     float* target, int64_t target_stride) const {
  const float* source = plane(image, strip);
  const int64_t below = row_floats;
  const Point* point = points(field_of(image, strips[strip].first, tap)) + first;
  for (const Point* end = point + count; point < end; ++point, target += target_stride) {
    const float* corner = source + int64_t{point->corner} * kWidth;
    const F32 right = simd::splat(point->across);
    const F32 left = 1.0F - right;
    const F32 bottom = simd::splat(point->down) * point->mask;
    const F32 top = point->mask - bottom;
    OPKILN_UNROLL
    for (int at = 0; at < kWidth; at += kLanes) {
      const auto across = [&](const float* row) {
        return simd::fma(simd::load(row + at), left, simd::load(row + kWidth + at) * right);
      };
      simd::store(target + at, simd::fma(across(corner), top, across(corner + below) * bottom));
    }
  }
}

}  // namespace opkiln::ops::OPKILN_SIMD::deform
