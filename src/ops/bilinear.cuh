// Bilinear samples of channels-last planes. A thread shares a point's geometry among a packet of
// neighbouring channels, and a team of neighbouring lanes takes neighbouring packets.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/cuda/vectors.cuh"
#include "ops/bilinear_point.h"
#include "ops/real.h"

namespace opkiln::ops {

using cuda::Vector;

// A contiguous tensor of one of kReals, for what is too small to deserve a kernel for each dtype.
struct Reals {
  Reals() = default;
  explicit Reals(const TensorView& view) : data(view.data), dtype(view.dtype) {}

  template <class Real>
  __device__ Real get(int64_t index) const {
    if (dtype == DType::kFloat64) return static_cast<const double*>(data)[index];
    return load_float(data, dtype, index);
  }

  template <class Real>
  __device__ void set(int64_t index, Real value) const {
    if (dtype == DType::kFloat64) {
      static_cast<double*>(data)[index] = value;
    } else {
      store_float(data, dtype, index, value);
    }
  }

  void* data = nullptr;
  DType dtype = DType::kFloat32;
};

// Teams have enough lanes for `packets`, if a warp has. Those in a span of a warp share one sum.
struct Teams {
  explicit Teams(int64_t packets) {
    while (lanes() < packets && lanes() < cuda::kWarpSize) ++shift;
  }

  __host__ __device__ int lanes() const { return 1 << shift; }
  __host__ __device__ int span() const { return 1 << span_shift; }
  __device__ int count() const { return span() >> shift; }
  __device__ int lane() const { return threadIdx.x & (lanes() - 1); }
  __device__ int lane_in_span() const { return threadIdx.x & (span() - 1); }
  __device__ int own() const { return lane_in_span() >> shift; }

  __device__ unsigned span_mask() const {
    const int first = threadIdx.x % cuda::kWarpSize - lane_in_span();
    return cuda::kAllLanes >> (cuda::kWarpSize - span()) << first;
  }

  template <class Real>
  __device__ SampleGradient<Real> sum_within(SampleGradient<Real> sums) const {
    for (int distance = 1; distance < lanes(); distance *= 2) {
      sums.sample += __shfl_xor_sync(cuda::kAllLanes, sums.sample, distance);
      sums.slope_y += __shfl_xor_sync(cuda::kAllLanes, sums.slope_y, distance);
      sums.slope_x += __shfl_xor_sync(cuda::kAllLanes, sums.slope_x, distance);
    }
    return sums;
  }

  template <class Real, int Width>
  __device__ Vector<Real, Width> sum_across(Vector<Real, Width> sums) const {
    for (int distance = lanes(); distance < span(); distance *= 2) {
#pragma unroll
      for (int i = 0; i < Width; ++i) sums[i] += __shfl_xor_sync(span_mask(), sums[i], distance);
    }
    return sums;
  }

  int shift = 0;
  int span_shift = 5;
};

// As whole words, or the compiler would take 16-bit values apart before it knows of a use.
template <class T, int Width>
__device__ Vector<T, Width> load_or_zeros(const Vector<T, Width>* packet, bool exists) {
  constexpr int kBytes = sizeof(*packet);
  using Words = std::conditional_t<kBytes == 16, uint4,
                                   std::conditional_t<kBytes == 8, uint2, Vector<T, Width>>>;
  Words words = {};
  if (exists) words = *reinterpret_cast<const Words*>(packet);
  return bit_cast<Vector<T, Width>>(words);
}

template <class T, int Width, class Real>
__device__ void add_weighted(Vector<Real, Width>& sums, const Vector<T, Width>& packet,
                             Real weight) {
#pragma unroll
  for (int i = 0; i < Width; ++i) sums[i] += Real(packet[i]) * weight;
}

template <class T, class Real, int Width>
__device__ Vector<T, Width> rounded(const Vector<Real, Width>& sums) {
  Vector<T, Width> packet;
#pragma unroll
  for (int i = 0; i < Width; ++i) packet[i] = T(sums[i]);
  return packet;
}

// One packet of each of a point's four pixels, with zeros for those outside the plane. No branch
// parts the loads, so they are in flight together.
template <class T, int Width>
struct Corners {
  using Real = RealFor<T>;

  // `plane` is that packet of pixel 0, and `stride` counts packets.
  __device__ Corners(const BilinearPoint<Real>& at, const Vector<T, Width>* plane, int stride)
      : at(at) {
    const Vector<T, Width>* first = plane + at.pixel(0) * stride;
    const int64_t below = int64_t{at.width} * stride;
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      packets[corner] =
          load_or_zeros(first + corner / 2 * below + corner % 2 * stride, at.has(corner));
    }
  }

  __device__ void add_sample(Vector<Real, Width>& sums, Real factor) const {
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      add_weighted(sums, packets[corner], at.has(corner) ? factor * at.weight(corner) : Real(0));
    }
  }

  __device__ void add_gradient(SampleGradient<Real>& sums, const Vector<T, Width>& gradient) const {
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      Real product = 0;
#pragma unroll
      for (int i = 0; i < Width; ++i) product += Real(packets[corner][i]) * Real(gradient[i]);
      sums = at.add_corner(sums, corner, product);
    }
  }

  BilinearPoint<Real> at;
  Vector<T, Width> packets[4];
};

}  // namespace opkiln::ops
