// A few tokens stream the weights, a warp for each row. More take tiles through shared memory: to
// the tensor cores if both sides have one 16-bit dtype, and otherwise in float32.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>

#include "kernels/cuda/features.cuh"
#include "kernels/cuda/vectors.cuh"
#include "ops/dense_linear/dense_linear.h"

namespace opkiln::ops {
namespace {

using namespace opkiln::cuda;

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kWide = 8;
constexpr int kMostStreamedTokens = 4;
constexpr int kTile = 128;  // Tokens and outputs of a block.
constexpr int kDepth = 32;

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

  __device__ void store(int64_t token, int64_t row, float sum) const {
    if (token >= tokens || row >= rows) return;
    if (bias != nullptr) sum += load_float(bias, bias_dtype, row);
    store_float(y, x_dtype, token * rows + row, sum);
  }

  // Blocks that share weights are neighbours, so those are read from memory once.
  __device__ int64_t first_token() const { return blockIdx.x % ceil_div(tokens, kTile) * kTile; }
  __device__ int64_t first_row() const { return blockIdx.x / ceil_div(tokens, kTile) * kTile; }
};

template <class X, class W>
__global__ void __launch_bounds__(kThreads) stream_kernel(const Product product) {
  const int64_t token = blockIdx.x % product.tokens;
  const int64_t row = blockIdx.x / product.tokens * kWarps + threadIdx.x / kWarpSize;
  const int64_t vectors = product.depth / kWide;
  await_earlier_kernels(false);
  if (row >= product.rows) return;
  const auto* x = static_cast<const Vector<X, kWide>*>(product.x) + token * vectors;
  const auto* weights = static_cast<const Vector<W, kWide>*>(product.weight) + row * vectors;
  float sum = 0;
#pragma unroll 4
  for (int64_t at = threadIdx.x % kWarpSize; at < vectors; at += kWarpSize) {
    const Vector<W, kWide> w = weights[at];
    const Vector<X, kWide> values = x[at];
#pragma unroll
    for (int i = 0; i < kWide; ++i) sum = fmaf(w[i], values[i], sum);
  }
  sum = warp_sum(sum);
  if (threadIdx.x % kWarpSize == 0) product.store(token, row, sum);
}

// A thread's part of kTile rows by kDepth columns of 16-bit values, on its way to shared memory.
struct Stage {
  static constexpr int kPerRow = kDepth / kWide;
  static constexpr int kCount = kTile * kPerRow / kThreads;

  uint4 words[kCount];

  __device__ void load(const void* matrix, int64_t first, int64_t rows, int64_t depth, int64_t k) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int64_t row = first + (i * kThreads + threadIdx.x) / kPerRow;
      const int64_t column = k + threadIdx.x % kPerRow * kWide;
      const auto* source = static_cast<const uint4*>(matrix) + (row * depth + column) / kWide;
      words[i] = row < rows && column < depth ? *source : uint4{};
    }
  }

  template <class T>
  __device__ void store(T (*tile)[kDepth + kWide]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      T* row = tile[(i * kThreads + threadIdx.x) / kPerRow];
      reinterpret_cast<uint4*>(row)[threadIdx.x % kPerRow] = words[i];
    }
  }
};

// A warp has 64 tokens by 32 outputs.
template <class T>
__global__ void __launch_bounds__(kThreads) tensor_core_kernel(const Product product) {
  namespace wmma = nvcuda::wmma;
  constexpr int kStride = kDepth + kWide;  // The spare columns keep rows in different banks.
  __shared__ alignas(32) T xs[kTile][kStride];
  __shared__ alignas(32) T weights[kTile][kStride];
  __shared__ alignas(32) float results[kWarps][16 * 16];
  const int warp = threadIdx.x / kWarpSize;
  const int token = warp / 4 * 64;
  const int row = warp % 4 * 32;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums[8];
#pragma unroll
  for (auto& sum : sums) wmma::fill_fragment(sum, 0);

  Stage x;
  Stage weight;
  const auto load = [&](int64_t k) {
    x.load(product.x, product.first_token(), product.tokens, product.depth, k);
    weight.load(product.weight, product.first_row(), product.rows, product.depth, k);
  };
  await_earlier_kernels(false);
  load(0);
  for (int64_t k = 0; k < product.depth; k += kDepth) {
    __syncthreads();
    x.store(xs);
    weight.store(weights);
    __syncthreads();
    load(k + kDepth);
#pragma unroll
    for (int step = 0; step < kDepth; step += 16) {
      wmma::fragment<wmma::matrix_a, 16, 16, 16, T, wmma::row_major> a;
      wmma::fragment<wmma::matrix_b, 16, 16, 16, T, wmma::col_major> b[2];
      wmma::load_matrix_sync(b[0], &weights[row][step], kStride);
      wmma::load_matrix_sync(b[1], &weights[row + 16][step], kStride);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i % 2 == 0) wmma::load_matrix_sync(a, &xs[token + i / 2 * 16][step], kStride);
        wmma::mma_sync(sums[i], a, b[i % 2], sums[i]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    wmma::store_matrix_sync(results[warp], sums[i], 16, wmma::mem_row_major);
    __syncwarp();
#pragma unroll 1
    for (int at = threadIdx.x % kWarpSize; at < 16 * 16; at += kWarpSize) {
      product.store(product.first_token() + token + i / 2 * 16 + at / 16,
                    product.first_row() + row + i % 2 * 16 + at % 16, results[warp][at]);
    }
    __syncwarp();
  }
}

// For any dtypes, sizes and alignment. A thread has 8 tokens by 8 outputs, each 16 apart.
__global__ void __launch_bounds__(kThreads) float_kernel(const Product product) {
  __shared__ float xs[kTile][kDepth + 1];
  __shared__ float weights[kTile][kDepth + 1];
  const int token = threadIdx.x / 16;
  const int row = threadIdx.x % 16;
  const int64_t first_token = product.first_token();
  const int64_t first_row = product.first_row();
  float sums[8][8] = {};
  await_earlier_kernels(false);
  for (int64_t k = 0; k < product.depth; k += kDepth) {
    const int column = threadIdx.x % kDepth;
    const auto value = [&](const void* matrix, DType dtype, int64_t index, int64_t count) {
      const bool inside = index < count && k + column < product.depth;
      return inside ? load_float(matrix, dtype, index * product.depth + k + column) : 0;
    };
    __syncthreads();
    for (int i = threadIdx.x / kDepth; i < kTile; i += kThreads / kDepth) {
      xs[i][column] = value(product.x, product.x_dtype, first_token + i, product.tokens);
      weights[i][column] = value(product.weight, product.weight_dtype, first_row + i, product.rows);
    }
    __syncthreads();
#pragma unroll 2
    for (int step = 0; step < kDepth; ++step) {
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        float& sum = sums[i / 8][i % 8];
        sum = fmaf(xs[token + i / 8 * 16][step], weights[row + i % 8 * 16][step], sum);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 64; ++i) {
    product.store(first_token + token + i / 8 * 16, first_row + row + i % 8 * 16,
                  sums[i / 8][i % 8]);
  }
}

Status dense_linear_cuda(const DenseLinearArgs& args, Context& context) {
  if (args.y.numel() == 0) return Status::success();
  const Product product{args.x.data,
                        args.weight.data,
                        args.bias ? args.bias->data : nullptr,
                        args.y.data,
                        args.x.dtype,
                        args.weight.dtype,
                        args.bias ? args.bias->dtype : DType::kFloat32,
                        args.y.rows(),
                        args.weight.size(0),
                        args.weight.size(1)};
  const bool is_wide = product.depth % kWide == 0 && are_aligned(product.x, product.weight);
  auto* kernel = float_kernel;
  int64_t blocks = ceil_div(product.tokens, kTile) * ceil_div(product.rows, kTile);
  if (is_wide && product.tokens <= kMostStreamedTokens) {
    kernel = visit_float(product.x_dtype, [&](auto x) {
      return visit_float(product.weight_dtype,
                         [](auto w) { return &stream_kernel<decltype(x), decltype(w)>; });
    });
    blocks = product.tokens * ceil_div(product.rows, kWarps);
  } else if (is_wide && product.x_dtype == product.weight_dtype) {
    if (product.x_dtype == DType::kFloat16) kernel = tensor_core_kernel<__half>;
    if (product.x_dtype == DType::kBFloat16) kernel = tensor_core_kernel<__nv_bfloat16>;
  }
  OPKILN_REQUIRE(blocks <= INT32_MAX, "x and weight are too large for one launch");
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  return queue.launch({static_cast<unsigned>(blocks), kThreads}, kernel, product);
}

}  // namespace

OPKILN_KERNELS(_dense_linear, DenseLinearArgs) { op.kernel(Device::kCuda, dense_linear_cuda); }

}  // namespace opkiln::ops
