// One image at a time, each pass is a dense product with the float32 matrix of all its samples, or
// gives that one's gradient. Samples are [channel, tap, pixel], and points are laid out as the
// mask.
#pragma METAL fp contract(off)

#include "kernels/metal/matmul.metal.h"
#include "ops/bilinear.metal.h"

using namespace opkiln;
using namespace opkiln::ops;

#define OPKILN_IMAGE_PARAMETERS                                                       \
  device const void *input, device const void *offset, device const void *mask,       \
      constant ulong &dtypes, constant long &number, constant int2 &channels,         \
      constant int2 &sides, constant int2 &output_sides, constant int2 &kernel_sides, \
      constant int2 &stride, constant int2 &padding, constant int2 &dilation, constant uint &count
#define OPKILN_IMAGE                                                                              \
  {                                                                                               \
    {input, dtype_at(dtypes, 0)}, {offset, dtype_at(dtypes, 1)}, {mask, dtype_at(dtypes, 2)},     \
        number, channels.x, channels.y, sides.x, sides.y, output_sides.x *output_sides.y,         \
        output_sides.y, kernel_sides.x *kernel_sides.y, kernel_sides.y, stride, padding, dilation \
  }

// A field is the points of one tap of one offset group.
struct Image {
  Floats input;
  Floats offset;
  Floats mask;
  long number;
  int channels;
  int offset_channels;
  int height;
  int width;
  int pixels;
  int output_width;
  int taps;
  int kernel_width;
  int2 stride;  // Down, then across.
  int2 padding;
  int2 dilation;

  // Where the mask has the first point of a field.
  long first_point(int field) const {
    return (number * (channels / offset_channels) * taps + field) * pixels;
  }

  BilinearPoint<float> point_at(int field, int pixel) const {
    const long at = 2 * first_point(field) + pixel;
    const int y =
        pixel / output_width * stride.x - padding.x + field % taps / kernel_width * dilation.x;
    const int x = pixel % output_width * stride.y - padding.y + field % kernel_width * dilation.y;
    return bilinear_point(static_cast<float>(y) + offset[at],
                          static_cast<float>(x) + offset[at + pixels], height, width);
  }

  float mask_at(int field, int pixel) const {
    return mask.exists() ? mask[first_point(field) + pixel] : 1.0F;
  }

  long plane_of(int channel) const { return (number * channels + channel) * height * width; }

  long sample_of(int channel, int field, int pixel) const {
    return (static_cast<long>(channel) * taps + field % taps) * pixels + pixel;
  }

  // The channels that a thread takes if `runs` share those of each offset group.
  int2 run_of(int offset_group, int run, int runs) const {
    const int length = (offset_channels + runs - 1) / runs;
    const int first = offset_group * offset_channels;
    return int2(first + run * length, first + min((run + 1) * length, offset_channels));
  }
};

// The grid is points, by runs of channels.
kernel void sample_points(OPKILN_IMAGE_PARAMETERS, device float* samples, constant int& runs,
                          uint2 index [[thread_position_in_grid]]) {
  if (index.x >= count) return;
  const Image image = OPKILN_IMAGE;
  const int field = index.x / image.pixels;
  const int pixel = index.x % image.pixels;
  const BilinearPoint<float> at = image.point_at(field, pixel);
  const float factor = image.mask_at(field, pixel);
  const int2 run = image.run_of(field / image.taps, index.y, runs);
  for (int channel = run.x; channel < run.y; ++channel) {
    float sum = 0;
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      if (!at.has(corner)) continue;
      sum += at.weight(corner) * image.input[image.plane_of(channel) + at.pixel(corner)];
    }
    samples[image.sample_of(channel, field, pixel)] = factor * sum;
  }
}

// A thread sets the gradients of one point's offsets and mask, and files it under its cell.
kernel void differentiate_points(OPKILN_IMAGE_PARAMETERS, device const float* grad_samples,
                                 device void* grad_offset, device void* grad_mask,
                                 device ulong* keys, device float* shares,
                                 uint point [[thread_position_in_grid]]) {
  if (point >= count) return;
  const Image image = OPKILN_IMAGE;
  const int field = point / image.pixels;
  const int pixel = point % image.pixels;
  const BilinearPoint<float> at = image.point_at(field, pixel);
  const int2 run = image.run_of(field / image.taps, 0, 1);
  SampleGradient<float> sums = {};
  for (int channel = run.x; channel < run.y; ++channel) {
    const float gradient = grad_samples[image.sample_of(channel, field, pixel)];
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      if (!at.has(corner)) continue;
      const float value = image.input[image.plane_of(channel) + at.pixel(corner)];
      sums = at.add_corner(sums, corner, gradient * value);
    }
  }
  const float factor = image.mask_at(field, pixel);
  const long first = image.first_point(field);
  const WritableFloats slopes = {grad_offset, image.offset.dtype};
  store_float(grad_mask, image.offset.dtype, first + pixel, sums.sample);
  slopes.set(2 * first + pixel, factor * sums.slope_y);
  slopes.set(2 * first + image.pixels + pixel, factor * sums.slope_x);
  file_point(keys, shares, point, field / image.taps * image.height * image.width, at, factor);
}

struct SampleGradients {
  device const float* first;  // Of the first channel.
  long channel_stride;
  int channels;

  float4 four(uint point) const {
    float4 values = float4(0.0F);
    for (int i = 0; i < channels; ++i)
      values[i] = first[i * channel_stride + point % channel_stride];
    return values;
  }
};

// The grid is cells, by runs of at most four channels.
kernel void gather_pixels(OPKILN_IMAGE_PARAMETERS, device const float* grad_samples,
                          device void* grad_input, device const ulong* keys,
                          device const float* shares, constant int2& points_and_runs,
                          uint2 index [[thread_position_in_grid]]) {
  if (index.x >= count) return;
  const Image image = OPKILN_IMAGE;
  const int plane = image.height * image.width;
  const int pixel = index.x % plane;
  const int2 run = image.run_of(index.x / plane, index.y, points_and_runs.y);
  const PointLists lists = {keys, shares, static_cast<uint>(points_and_runs.x)};
  const SampleGradients gradients = {grad_samples + image.sample_of(run.x, 0, 0),
                                     image.sample_of(1, 0, 0), run.y - run.x};
  const float4 sums =
      lists.gather(gradients, index.x, pixel / image.width, pixel % image.width, image.width);
  for (int channel = run.x; channel < run.y; ++channel) {
    store_float(grad_input, image.input.dtype, image.plane_of(channel) + pixel,
                sums[channel - run.x]);
  }
}

// One group's matrix, which is stored row by row, or else column by column.
struct Dense {
  Floats values;
  long first;
  int rows;
  int columns;
  bool is_transposed;

  int feature(int column) const { return column; }

  float4 four(long row, int column) const {
    const int count = row < rows ? columns - column : 0;
    if (!is_transposed) return values.four(first + row * columns + column, count);
    float4 result = float4(0.0F);
    for (int i = 0; i < min(count, 4); ++i) {
      result[i] = values[first + static_cast<long>(column + i) * rows + row];
    }
    return result;
  }

  Span span(int row, int column) const {
    return {
        {four(row, column), four(row, column + 4), four(row, column + 8), four(row, column + 12)}};
  }
};

// For multiply_matrix.
struct GroupProduct {
  Dense x;
  Floats biases;   // For each row.
  Floats earlier;  // Sums to add, laid out as y.
  WritableFloats y;
  long first_bias;
  long first_result;
  long tokens;
  int inputs;
  int outputs;

  float4 four_inputs(long token, int input) const { return x.four(token, input); }

  void finish(long token, int output, float sum) const {
    if (token >= tokens || output >= outputs) return;
    const long index = first_result + token * outputs + output;
    if (biases.exists()) sum += biases[first_bias + token];
    y.set(index, earlier.exists() ? sum + earlier[index] : sum);
  }
};

// y = x w, or x w^T unless IsPlain. The grid's z is groups, each with a matrix of each tensor, and
// the last three arguments count the matrices before the first group's.
template <bool IsPlain>
kernel void multiply_groups(device const void* x, device const void* w, device void* y,
                            device const void* biases, device const void* earlier,
                            constant ulong& dtypes, constant int2& rows_and_columns,
                            constant int2& depth_and_transposed, constant long& first_x,
                            constant long& first_w, constant long& first_y,
                            uint3 group [[threadgroup_position_in_grid]],
                            uint index [[thread_index_in_threadgroup]]) {
  threadgroup Panels panels;
  const int rows = rows_and_columns.x;
  const int columns = rows_and_columns.y;
  const int depth = depth_and_transposed.x;
  const long own = group.z;
  const Dense left = {{x, dtype_at(dtypes, 0)},
                      (first_x + own) * rows * depth,
                      rows,
                      depth,
                      depth_and_transposed.y != 0};
  const Dense right = {{w, dtype_at(dtypes, 1)},
                       (first_w + own) * depth * columns,
                       IsPlain ? depth : columns,
                       IsPlain ? columns : depth,
                       false};
  const GroupProduct product = {left,
                                {biases, dtype_at(dtypes, 3)},
                                {earlier, dtype_at(dtypes, 4)},
                                {y, dtype_at(dtypes, 2)},
                                own * rows,
                                (first_y + own) * rows * columns,
                                rows,
                                depth,
                                columns};
  multiply_matrix<IsPlain>(panels, product, right, uint2(group.x, group.y), index);
}

template
    [[host_name("multiply_plain")]] kernel decltype(multiply_groups<true>) multiply_groups<true>;
template [[host_name(
    "multiply_transposed")]] kernel decltype(multiply_groups<false>) multiply_groups<false>;
