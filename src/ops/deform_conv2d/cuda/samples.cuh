// The kernels that go between the input and its samples. They read a channels-last copy, in which
// each run of channels that share a group and an offset group is padded to whole packets.
//
// Samples are [image, pixel, group, tap, packet], and points are [image, pixel, offset group, tap].
#pragma once

#include <cstdint>
#include <numeric>

#include "kernels/cuda/divisor.cuh"
#include "ops/bilinear_gather.cuh"
#include "ops/deform_conv2d/deform_conv2d.h"

namespace opkiln::ops::deform {

using cuda::Divisor;

template <class T>
inline constexpr int kWidth = 16 / sizeof(T);

template <class T>
using Packet = Vector<T, kWidth<T>>;

// Where a point is. Its image counts from the first of its batch.
struct Place {
  int image;
  int pixel;
  int offset_group;
  int tap;
};

// A few images, which go through the kernels together.
struct Batch {
  Batch(const DeformConv& conv, int packet_width)
      : offset(conv.args.offset),
        mask(conv.args.mask ? Reals(*conv.args.mask) : Reals()),
        height(conv.height),
        width(conv.width),
        channels(conv.channels),
        groups(conv.groups),
        run(std::gcd(conv.group_channels, conv.offset_channels)),
        run_packets(ceil_div(run, packet_width)),
        packets(channels / run * run_packets.value()),
        group_packets(packets / groups),
        offset_packets(packets / conv.offset_groups),
        pixels(conv.pixels),
        output_width(conv.args.offset.size(3)),
        offset_groups(conv.offset_groups),
        taps(conv.taps),
        kernel_width(conv.args.weight.size(3)),
        stride(pair_of(conv.args.stride)),
        padding(pair_of(conv.args.padding)),
        dilation(pair_of(conv.args.dilation)) {}

  static int2 pair_of(const IntList& list) { return make_int2(list[1], list[0]); }

  __host__ __device__ int points() const {
    return images * pixels.value() * offset_groups.value() * taps.value();
  }

  __device__ Place place_of(int point) const {
    Place place;
    place.tap = taps.take(point);
    place.offset_group = offset_groups.take(point);
    place.pixel = pixels.take(point);
    place.image = point;
    return place;
  }

  // An index into [N, offset groups, taps].
  __device__ int64_t field_of(Place place) const {
    return ((first_image + place.image) * offset_groups.value() + place.offset_group) *
               taps.value() +
           place.tap;
  }

  template <class Real>
  __device__ BilinearPoint<Real> point_at(Place place) const {
    const int64_t at = 2 * field_of(place) * pixels.value() + place.pixel;
    const int x = output_width.take(place.pixel) * stride.x - padding.x +
                  kernel_width.take(place.tap) * dilation.x;
    const int y = place.pixel * stride.y - padding.y + place.tap * dilation.y;
    return bilinear_point(Real(y) + offset.get<Real>(at),
                          Real(x) + offset.get<Real>(at + pixels.value()), height, width);
  }

  template <class Real>
  __device__ Real mask_at(Place place) const {
    if (mask.data == nullptr) return 1;
    return mask.get<Real>(field_of(place) * pixels.value() + place.pixel);
  }

  // Where the copy of the input has an image.
  __device__ int64_t plane_of(int image) const { return int64_t{image} * height * width * packets; }

  // Where the samples have one of a point's packets, which counts through all channels.
  __device__ int64_t sample_of(Place place, int packet) const {
    const int within = group_packets.take(packet);
    const int64_t group = int64_t{place.image * pixels.value() + place.pixel} * groups + packet;
    return (group * taps.value() + place.tap) * group_packets.value() + within;
  }

  // Calls body(index in the packet, channel) for all of a packet but its padding.
  template <int Width, class Body>
  __device__ void for_each_channel(int packet, const Body& body) const {
    const int first = run_packets.take(packet) * Width;
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      if (first + i < run) body(i, packet * run + first + i);
    }
  }

  int64_t first_image = 0;
  int images = 0;
  Reals offset;
  Reals mask;
  int height;
  int width;
  int channels;
  int groups;
  int run;
  Divisor run_packets;
  int packets;
  Divisor group_packets;
  int offset_packets;
  Divisor pixels;
  Divisor output_width;
  Divisor offset_groups;
  Divisor taps;
  Divisor kernel_width;
  int2 stride;
  int2 padding;
  int2 dilation;
};

inline constexpr int kSampleThreads = 256;
inline constexpr int kSampleSteps = 4;  // The packets for which a thread uses a point's geometry.

// Calls store(packet, samples) for this thread's packets of a point that has Lanes lanes.
template <int Lanes, class T, class Store>
__device__ void sample_point(const Batch& batch, Place place, const Packet<T>* input,
                             const Store& store) {
  using Real = RealFor<T>;
  const auto at = batch.point_at<Real>(place);
  const Real mask = batch.mask_at<Real>(place);
  input += batch.plane_of(place.image);
#pragma unroll 2
  for (int own = blockIdx.y * Lanes + threadIdx.x % Lanes; own < batch.offset_packets;
       own += gridDim.y * Lanes) {
    const int packet = place.offset_group * batch.offset_packets + own;
    Vector<Real, kWidth<T>> sums = {};
    Corners(at, input + packet, batch.packets).add_sample(sums, Real(1));
#pragma unroll
    for (Real& sum : sums.values) sum *= mask;
    store(packet, rounded<T>(sums));
  }
}

inline cuda::Launch sampling_grid(const Batch& batch, int64_t points, int lanes) {
  const int64_t slices = ceil_div(batch.offset_packets, lanes * kSampleSteps);
  return {dim3(ceil_div(points, kSampleThreads / lanes), std::min<int64_t>(slices, 64)),
          kSampleThreads};
}

// Neighbouring points are the taps of a pixel, which find each other's corners in L1.
template <class T, int Lanes>
__global__ void __launch_bounds__(kSampleThreads)
    sample_by_pixel(Batch batch, const Packet<T>* input, Packet<T>* samples) {
  cuda::await_earlier_kernels();
  const int point = blockIdx.x * (kSampleThreads / Lanes) + threadIdx.x / Lanes;
  if (point >= batch.points()) return;
  const Place place = batch.place_of(point);
  sample_point<Lanes, T>(batch, place, input, [&](int packet, const Packet<T>& values) {
    samples[batch.sample_of(place, packet)] = values;
  });
}

// For the weight's gradient: [channel, tap, image, pixel], with zeros up to `padded` pixels.
template <class T, int Lanes>
__global__ void __launch_bounds__(kSampleThreads)
    sample_by_channel(Batch batch, Divisor padded, const Packet<T>* input, T* samples) {
  cuda::await_earlier_kernels();
  int rest = blockIdx.x * (kSampleThreads / Lanes) + threadIdx.x / Lanes;
  Place place;
  const int pixel = padded.take(rest);
  place.pixel = min(pixel, batch.pixels.value() - 1);
  place.tap = batch.taps.take(rest);
  place.offset_group = batch.offset_groups.take(rest);
  place.image = rest;
  if (place.image >= batch.images) return;
  const int64_t row = int64_t{batch.images} * padded.value();
  samples += place.tap * row + place.image * padded.value() + pixel;
  sample_point<Lanes, T>(batch, place, input, [&](int packet, const Packet<T>& values) {
    batch.for_each_channel<kWidth<T>>(packet, [&](int i, int channel) {
      samples[channel * batch.taps.value() * row] = pixel == place.pixel ? values[i] : T{};
    });
  });
}

// Sets the gradients of the offsets and of the mask, and files each point under its cell.
template <class T>
__global__ void __launch_bounds__(kSampleThreads)
    differentiate_points(Batch batch, Teams teams, const Packet<T>* input,
                         const Packet<T>* grad_samples, Reals grad_offset, Reals grad_mask,
                         PointLists lists) {
  using Real = RealFor<T>;
  cuda::await_earlier_kernels();
  const int point = blockIdx.x * (kSampleThreads >> teams.shift) + (threadIdx.x >> teams.shift);
  const Place place = batch.place_of(min(point, batch.points() - 1));
  const auto at = batch.point_at<Real>(place);
  const Real mask = batch.mask_at<Real>(place);
  input += batch.plane_of(place.image);
  SampleGradient<Real> sums = {};
#pragma unroll 2
  for (int own = teams.lane(); own < batch.offset_packets; own += teams.lanes()) {
    const int packet = place.offset_group * batch.offset_packets + own;
    const Packet<T> gradient = grad_samples[batch.sample_of(place, packet)];
    Corners(at, input + packet, batch.packets).add_gradient(sums, gradient);
  }
  sums = teams.sum_within(sums);
  if (teams.lane() != 0 || point >= batch.points()) return;
  const int64_t first = batch.field_of(place) * batch.pixels.value();
  grad_mask.set(first + place.pixel, sums.sample);
  grad_offset.set(2 * first + place.pixel, mask * sums.slope_y);
  grad_offset.set(2 * first + batch.pixels.value() + place.pixel, mask * sums.slope_x);
  const int plane = place.image * batch.offset_groups.value() + place.offset_group;
  lists.file(point, plane * batch.height * batch.width, at, mask);
}

// For gather_pixels. Planes are [image, offset group].
template <class T>
struct InputGradients {
  using Element = T;
  static constexpr int kWidth = deform::kWidth<T>;

  __device__ CellPlace place(int pixel) const {
    const int column = width.take(pixel);
    return {pixel, column, batch.width};
  }

  __device__ const Packet<T>* rows(int plane, int packet) const {
    return grad_samples + batch.sample_of({}, batch.offset_groups.take(plane) * packets + packet);
  }

  __device__ int row_of(int point) const {
    const int tap = batch.taps.take(point);
    return batch.offset_groups.quotient(point) * batch.groups * batch.taps.value() + tap;
  }

  __device__ void store(int plane, int pixel, int packet,
                        const Vector<RealFor<T>, kWidth>& sums) const {
    packet += batch.offset_groups.take(plane) * packets;
    const int64_t first = (batch.first_image + plane) * batch.channels;
    batch.for_each_channel<kWidth>(packet, [&](int i, int channel) {
      grad_input[(first + channel) * pixels + pixel] = T(sums[i]);
    });
  }

  Batch batch;
  const Packet<T>* grad_samples;
  T* grad_input;
  int packets = batch.offset_packets;
  int row_stride = batch.group_packets.value();
  int pixels = batch.height * batch.width;
  Divisor width{batch.width};
};

}  // namespace opkiln::ops::deform
