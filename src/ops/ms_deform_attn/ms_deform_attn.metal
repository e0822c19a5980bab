// Neighbouring threads take neighbouring channels, four each.
#pragma METAL fp contract(off)

#include "ops/bilinear.metal.h"
// After Metal's library, whose functions it calls.
#include "ops/ms_deform_attn/level.h"

using namespace opkiln;
using namespace opkiln::ops;

#define OPKILN_ATTENTION_PARAMETERS                                                        \
  device const void *value, device const long *sides, device const void *locations,        \
      device const void *weights, constant ulong &dtypes, constant int2 &pixels_and_heads, \
      constant int2 &depth_and_queries, constant int2 &levels_and_points, constant uint &count
#define OPKILN_ATTENTION                                                                        \
  make_attention(value, sides, locations, weights, dtypes, pixels_and_heads, depth_and_queries, \
                 levels_and_points)

// A row is one head of one query.
struct Attention {
  Floats value;
  device const long* sides;
  Floats locations;
  Floats weights;
  int pixels;
  int heads;
  int depth;
  int queries;
  int levels;
  int points;  // In each level.

  uint fours() const { return (depth + 3) / 4; }

  Level level_after(Level level, int index) const {
    return level.next(sides[2 * index], sides[2 * index + 1], pixels);
  }

  BilinearPoint<float> point_at(Level level, long point) const {
    return level.point_at(locations[2 * point], locations[2 * point + 1]);
  }

  // An index into [B, M].
  long plane_of(uint row) const { return row / heads / queries * heads + row % heads; }

  long index_of(long plane, long pixel, int channel) const {
    return ((plane / heads * pixels + pixel) * heads + plane % heads) * depth + channel;
  }

  float4 four(long plane, long pixel, int channel) const {
    return value.four(index_of(plane, pixel, channel), depth - channel);
  }

  void store(device void* target, long index, int channel, float4 sums) const {
    for (int i = 0; i < min(depth - channel, 4); ++i) {
      store_float(target, value.dtype, index + i, sums[i]);
    }
  }
};

inline Attention make_attention(device const void* value, device const long* sides,
                                device const void* locations, device const void* weights,
                                ulong dtypes, int2 pixels_and_heads, int2 depth_and_queries,
                                int2 levels_and_points) {
  return {{value, dtype_at(dtypes, 0)},
          sides,
          {locations, dtype_at(dtypes, 1)},
          {weights, dtype_at(dtypes, 2)},
          pixels_and_heads.x,
          pixels_and_heads.y,
          depth_and_queries.x,
          depth_and_queries.y,
          levels_and_points.x,
          levels_and_points.y};
}

kernel void attend(OPKILN_ATTENTION_PARAMETERS, device void* output,
                   uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  const Attention attention = OPKILN_ATTENTION;
  const uint row = index / attention.fours();
  const int channel = index % attention.fours() * 4;
  const long plane = attention.plane_of(row);
  long point = static_cast<long>(row) * attention.levels * attention.points;
  float4 sums = float4(0.0F);
  Level level = {};
  for (int at_level = 0; at_level < attention.levels; ++at_level) {
    level = attention.level_after(level, at_level);
    for (int own = 0; own < attention.points; ++own, ++point) {
      const BilinearPoint<float> at = attention.point_at(level, point);
      const float weight = attention.weights[point];
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        if (!at.has(corner)) continue;
        sums += attention.four(plane, level.first_pixel + at.pixel(corner), channel) *
                (weight * at.weight(corner));
      }
    }
  }
  attention.store(output, static_cast<long>(row) * attention.depth + channel, channel, sums);
}

// A thread sets the gradients of one point's location and weight, and files it under its cell.
kernel void differentiate_points(OPKILN_ATTENTION_PARAMETERS, device const void* grad_output,
                                 device void* grad_locations, device void* grad_weights,
                                 device ulong* keys, device float* shares,
                                 uint point [[thread_position_in_grid]]) {
  if (point >= count) return;
  const Attention attention = OPKILN_ATTENTION;
  const Floats gradients = {grad_output, attention.value.dtype};
  const long row = point / attention.points / attention.levels;
  const int own_level = point / attention.points % attention.levels;
  const long plane = attention.plane_of(row);
  Level level = {};
  for (int index = 0; index <= own_level; ++index) level = attention.level_after(level, index);
  const BilinearPoint<float> at = attention.point_at(level, point);
  SampleGradient<float> sums = {};
  for (int corner = 0; corner < 4; ++corner) {
    if (!at.has(corner)) continue;
    float product = 0;
    for (int channel = 0; channel < attention.depth; channel += 4) {
      product += dot(gradients.four(row * attention.depth + channel, attention.depth - channel),
                     attention.four(plane, level.first_pixel + at.pixel(corner), channel));
    }
    sums = at.add_corner(sums, corner, product);
  }
  const float weight = attention.weights[point];
  const WritableFloats slopes = {grad_locations, attention.locations.dtype};
  store_float(grad_weights, attention.weights.dtype, point, sums.sample);
  slopes.set(2 * point, weight * sums.slope_x * static_cast<float>(level.width));
  slopes.set(2 * point + 1, weight * sums.slope_y * static_cast<float>(level.height));
  file_point(keys, shares, point, plane * attention.pixels + level.first_pixel, at, weight);
}

struct RowGradients {
  Floats rows;
  int row_points;
  int depth;
  int channel;

  float4 four(uint point) const {
    return rows.four(static_cast<long>(point / row_points) * depth + channel, depth - channel);
  }
};

kernel void gather_pixels(OPKILN_ATTENTION_PARAMETERS, device const void* grad_output,
                          device void* grad_value, device const ulong* keys,
                          device const float* shares, constant uint& points,
                          uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  const Attention attention = OPKILN_ATTENTION;
  const uint cell = index / attention.fours();
  const int channel = index % attention.fours() * 4;
  const int pixel = cell % attention.pixels;
  Level level = {};
  for (int at = 0; at < attention.levels && pixel >= level.end(); ++at) {
    level = attention.level_after(level, at);
  }
  float4 sums = float4(0.0F);
  if (pixel < level.end()) {
    const PointLists lists = {keys, shares, points};
    const RowGradients gradients = {{grad_output, attention.value.dtype},
                                    attention.levels * attention.points,
                                    attention.depth,
                                    channel};
    const int within = pixel - static_cast<int>(level.first_pixel);
    sums = lists.gather(gradients, cell, within / level.width, within % level.width, level.width);
  }
  attention.store(grad_value, attention.index_of(cell / attention.pixels, pixel, channel), channel,
                  sums);
}
