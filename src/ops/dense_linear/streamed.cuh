// Dense products whose operands go straight into registers, in vectors of 8. Both must be aligned
// to those.
#pragma once

#include <cstdint>

#include "kernels/cuda/features.cuh"
#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/vectors.cuh"

namespace opkiln::ops::dense {

using namespace opkiln::cuda;

inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / kWarpSize;
inline constexpr int kWide = 8;

struct Product {
  const void* x;
  const void* weight;
  const void* bias;
  void* y;
  DType x_dtype;
  DType weight_dtype;
  DType bias_dtype;
  int64_t tokens;
  int64_t rows;
  int64_t depth;

  // These two give the last one for any past it, whose sums store() then drops.
  template <class Values>
  __device__ const Values* token(int64_t index) const {
    return static_cast<const Values*>(x) + min(index, tokens - 1) * (depth / kWide);
  }

  template <class Values>
  __device__ const Values* row(int64_t index) const {
    return static_cast<const Values*>(weight) + min(index, rows - 1) * (depth / kWide);
  }

  __device__ float bias_of(int64_t row) const {
    return bias != nullptr ? load_float(bias, bias_dtype, row) : 0;
  }

  __device__ void store(int64_t token, int64_t row, float sum) const {
    if (token >= tokens || row >= rows) return;
    store_float(y, x_dtype, token * rows + row, sum + bias_of(row));
  }
};

template <class Kernel, class... Args>
Status launch_blocks(const Queue& queue, int64_t blocks, int shared_bytes, Kernel kernel,
                     const Args&... args) {
  OPKILN_REQUIRE(blocks <= INT32_MAX, "x and weight are too large for one launch");
  return queue.launch({static_cast<unsigned>(blocks), kThreads, shared_bytes}, kernel, args...);
}

// A warp has Size tokens by Size rows. Blocks that share weights are neighbours.
template <class X, class W, int Size>
__global__ void __launch_bounds__(kThreads) stream_floats_kernel(const Product product) {
  const auto passes = static_cast<unsigned>(ceil_div(product.tokens, Size));
  const int64_t token = blockIdx.x % passes * Size;
  const int64_t row = (int64_t{blockIdx.x / passes} * kWarps + threadIdx.x / kWarpSize) * Size;
  await_earlier_kernels(false);
  if (row >= product.rows) return;
  float sums[Size * Size] = {};
#pragma unroll(Size == 1 ? 4 : 1)
  for (int64_t at = threadIdx.x % kWarpSize; at < product.depth / kWide; at += kWarpSize) {
    Vector<W, kWide> weights[Size];
    Vector<X, kWide> values[Size];
#pragma unroll
    for (int i = 0; i < Size; ++i) {
      weights[i] = product.row<Vector<W, kWide>>(row + i)[at];
      values[i] = product.token<Vector<X, kWide>>(token + i)[at];
    }
#pragma unroll
    for (int i = 0; i < Size * Size; ++i) {
#pragma unroll
      for (int k = 0; k < kWide; ++k) {
        sums[i] = fmaf(weights[i % Size][k], values[i / Size][k], sums[i]);
      }
    }
  }
  const int lane = threadIdx.x % kWarpSize;
  float own = 0;
#pragma unroll
  for (int i = 0; i < Size * Size; ++i) {
    const float sum = warp_sum(sums[i]);
    if (lane == i) own = sum;
  }
  if (lane < Size * Size) product.store(token + lane / Size, row + lane % Size, own);
}

// For any dtypes.
inline Status stream_floats(const Queue& queue, const Product& product) {
  constexpr int kSquare = 4;
  const int size = product.tokens < kSquare ? 1 : kSquare;
  auto* kernel = visit_float(product.x_dtype, [&](auto x) {
    return visit_float(product.weight_dtype, [&](auto w) {
      using X = decltype(x);
      using W = decltype(w);
      return size == 1 ? stream_floats_kernel<X, W, 1> : stream_floats_kernel<X, W, kSquare>;
    });
  });
  const int64_t blocks = ceil_div(product.tokens, size) * ceil_div(product.rows, size * kWarps);
  return launch_blocks(queue, blocks, 0, kernel, product);
}

inline constexpr int kMostStreamedHalves = 8;

// A warp has 16 rows, and `parts` warps take turns at the depth. Lane 4g + t loads vector t of each
// four from rows g and g + 8, and from token g: a tensor core doesn't mind which columns meet in a
// product, as long as both operands agree.
template <class T>
__global__ void __launch_bounds__(kThreads) stream_halves_kernel(const Product product, int parts) {
  constexpr int kUnroll = 4;
  constexpr int kTurn = 4 * kUnroll;  // Vectors.
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int g = lane / 4;
  const int t = lane % 4;
  const int part = warp % parts;
  const int64_t row = (int64_t{blockIdx.x} * (kWarps / parts) + warp / parts) * 16;
  const int64_t vectors = product.depth / kWide;
  if (part == 0 && lane < 16) {
    prefetch(product.row<uint4>(row + lane), min(vectors, int64_t{parts * kTurn}) * sizeof(uint4));
  }
  await_earlier_kernels(false);

  float sums[4] = {};
#pragma unroll 1
  for (int64_t first = part * kTurn; first < vectors; first += parts * kTurn) {
    uint4 upper[kUnroll] = {};
    uint4 lower[kUnroll] = {};
    uint4 x[kUnroll] = {};
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int64_t at = first + 4 * i + t;
      if (at >= vectors) continue;
      upper[i] = load_once(product.row<uint4>(row + g) + at);
      lower[i] = load_once(product.row<uint4>(row + g + 8) + at);
      x[i] = product.token<uint4>(g)[at];
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      mma<T>(sums, {{upper[i].x, lower[i].x, upper[i].y, lower[i].y}}, x[i].x, x[i].y);
      mma<T>(sums, {{upper[i].z, lower[i].z, upper[i].w, lower[i].w}}, x[i].z, x[i].w);
    }
  }
  admit_next_kernel();

  // The parts are added in a fixed order.
  __shared__ float held[kWarps][4][kWarpSize];
#pragma unroll
  for (int i = 0; i < 4; ++i) held[warp][i][lane] = sums[i];
  __syncthreads();
  for (int i = part; i < 4; i += parts) {
    float sum = 0;
    for (int other = 0; other < parts; ++other) sum += held[warp - part + other][i][lane];
    product.store(2 * t + i % 2, row + g + i / 2 * 8, sum);
  }
}

// For up to kMostStreamedHalves tokens, and operands of one 16-bit dtype.
inline Status stream_halves(const Queue& queue, const Product& product) {
  auto* kernel =
      visit_half(product.x_dtype, [](auto zero) { return &stream_halves_kernel<decltype(zero)>; });
  // Longer runs of each row are faster, but a small weight needs more blocks.
  const auto blocks = [&](int parts) { return ceil_div(product.rows, 16 * kWarps / parts); };
  int parts = kWarps;
  while (parts > 1 && blocks(parts / 2) >= 3 * queue.features.gpu.multiprocessors) parts /= 2;
  return launch_blocks(queue, blocks(parts), 0, kernel, product, parts);
}

}  // namespace opkiln::ops::dense
