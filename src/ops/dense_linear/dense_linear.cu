// Operands of one 16-bit dtype go to the tensor cores: a few tokens straight from memory, and more
// in tiles through shared memory. Other dtypes are multiplied in float32.
#include <algorithm>

#include "ops/dense_linear/dense_linear.h"
#include "ops/dense_linear/streamed.cuh"

namespace opkiln::ops {
namespace {

using namespace dense;

constexpr int kTile = 128;  // Outputs of a block, and its most tokens.

// A stage is 8 vectors of each of a block's rows of the weight, and then of each of its tokens.
template <int Tokens>
struct Stages {
  static constexpr int kVectors = 8;
  static constexpr int kRows = kTile + Tokens;
  static constexpr int kCount = Tokens == kTile ? 3 : 4;  // Under 99 KB, which every GPU has.
  static constexpr int kBytes = kCount * kRows * kVectors * sizeof(uint4);

  // Eight neighbouring rows have each vector in different banks.
  __device__ static uint4* at(uint4* shared, int slot, int row, int vector) {
    return shared + (slot * kRows + row) * kVectors + (vector ^ (row & (kVectors - 1)));
  }
};

// A warp has 32 outputs by half of the tokens. With several `parts` of the depth, the sums go to
// `partial`, which is [parts, tokens, rows]. Blocks that share weights are neighbours.
template <class T, int Tokens>
__global__ void __launch_bounds__(kThreads, 2)
    tensor_core_kernel(const Product product, int parts, float* partial) {
  using Ring = Stages<Tokens>;
  extern __shared__ uint4 ring[];
  const auto passes = static_cast<unsigned>(ceil_div(product.tokens, Tokens));
  const int64_t first_token = int64_t{blockIdx.x % passes} * Tokens;
  const int64_t first_row = int64_t{blockIdx.x / passes / parts} * kTile;
  const int part = blockIdx.x / passes % parts;
  const auto vectors = static_cast<int>(product.depth / kWide);
  const int stages = (vectors - 1) / (Ring::kVectors * parts) + 1;

  constexpr int kRowsAtOnce = kThreads / Ring::kVectors;
  const int copied_row = threadIdx.x / Ring::kVectors;
  const uint4* sources[Ring::kRows / kRowsAtOnce];
#pragma unroll
  for (int row = 0; row < Ring::kRows; row += kRowsAtOnce) {
    sources[row / kRowsAtOnce] = row < kTile
                                     ? product.row<uint4>(first_row + row + copied_row)
                                     : product.token<uint4>(first_token + row - kTile + copied_row);
  }
  const auto copy = [&](int stage, int slot) {
    const int vector = (part * stages + stage) * Ring::kVectors + threadIdx.x % Ring::kVectors;
    uint4* target = Ring::at(ring, slot, copied_row, threadIdx.x % Ring::kVectors);
#pragma unroll
    for (int row = 0; row < Ring::kRows && stage < stages; row += kRowsAtOnce) {
      copy_async(target + row * Ring::kVectors,
                 sources[row / kRowsAtOnce] + min(vector, vectors - 1), vector < vectors);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  await_earlier_kernels(false);
#pragma unroll
  for (int stage = 0; stage + 1 < Ring::kCount; ++stage) copy(stage, stage);

  const int lane = threadIdx.x % kWarpSize;
  const int own_row = threadIdx.x / kWarpSize % 4 * 32;
  const int own_token = threadIdx.x / kWarpSize / 4 * (Tokens / 2);
  float sums[2][Tokens / 16][4] = {};
  int slot = 0;
  for (int stage = 0; stage < stages; ++stage, slot = (slot + 1) % Ring::kCount) {
    asm volatile("cp.async.wait_group %0;" ::"n"(Ring::kCount - 2) : "memory");
    __syncthreads();
    copy(stage + Ring::kCount - 1, (slot + Ring::kCount - 1) % Ring::kCount);
#pragma unroll
    for (int vector = 0; vector < Ring::kVectors; vector += 2) {
      const auto load = [&](int row) {
        return load_matrices(Ring::at(ring, slot, row + lane % 16, vector + lane / 16));
      };
      const uint4 weights[2] = {load(own_row), load(own_row + 16)};
#pragma unroll
      for (int m = 0; m < Tokens / 16; m += 2) {
        const uint4 x = load(kTile + own_token + 8 * m);
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const Fragment a = {{weights[r].x, weights[r].y, weights[r].z, weights[r].w}};
          mma<T>(sums[r][m], a, x.x, x.z);
          mma<T>(sums[r][m + 1], a, x.y, x.w);
        }
      }
    }
  }
  admit_next_kernel();

  // Through shared memory, so that a warp writes neighbours.
  auto* results = reinterpret_cast<float(*)[kTile + 4]>(ring);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Tokens / 2; ++i) {
    const int token = own_token + i / 8 * 8 + lane % 4 * 2 + i % 2;
    results[token][own_row + i / 2 % 4 * 8 + lane / 4] = sums[i / 4 % 2][i / 8][i % 4];
  }
  __syncthreads();
  const int64_t row = first_row + threadIdx.x % kTile;
  if (row >= product.rows) return;
  const float bias = product.bias_of(row);
  const auto tokens = static_cast<int>(min(product.tokens - first_token, int64_t{Tokens}));
#pragma unroll 4
  for (int token = threadIdx.x / kTile; token < tokens; token += kThreads / kTile) {
    const float sum = results[token][threadIdx.x % kTile];
    const int64_t at = (part * product.tokens + first_token + token) * product.rows + row;
    if (parts > 1) {
      partial[at] = sum;
    } else {
      static_cast<T*>(product.y)[at] = T(sum + bias);
    }
  }
}

// In a fixed order.
__global__ void __launch_bounds__(kThreads)
    add_parts_kernel(const Product product, int parts, const float* partial) {
  const unsigned at = blockIdx.x * kThreads + threadIdx.x;
  const auto rows = static_cast<unsigned>(product.rows);
  const int64_t count = product.tokens * product.rows;
  await_earlier_kernels();
  if (at >= count) return;
  float sum = 0;
#pragma unroll 8
  for (int part = 0; part < parts; ++part) sum += partial[part * count + at];
  product.store(at / rows, at % rows, sum);
}

template <int Tokens>
Status multiply_tiles(const Queue& queue, const Product& product) {
  constexpr int kLeastDepth = 256;  // Of a part.
  const int64_t tiles = ceil_div(product.tokens, Tokens) * ceil_div(product.rows, kTile);
  const int room = (Tokens < kTile ? 2 : 1) * queue.features.gpu.multiprocessors;
  const auto parts =
      static_cast<int>(std::max<int64_t>(std::min(room / tiles, product.depth / kLeastDepth), 1));
  const int64_t count = product.tokens * product.rows;
  float* partial = nullptr;
  if (parts > 1) OPKILN_TRY(queue.context.scratch(partial, parts * count));
  auto* kernel = visit_half(product.x_dtype,
                            [](auto zero) { return &tensor_core_kernel<decltype(zero), Tokens>; });
  OPKILN_TRY(
      launch_blocks(queue, tiles * parts, Stages<Tokens>::kBytes, kernel, product, parts, partial));
  if (parts == 1) return Status::success();
  return launch_blocks(queue, ceil_div(count, kThreads), 0, add_parts_kernel, product, parts,
                       partial);
}

// For any dtypes, sizes and alignment. A thread has 8 tokens by 8 outputs, each 16 apart.
__global__ void __launch_bounds__(kThreads) float_kernel(const Product product) {
  constexpr int kDepth = 32;
  __shared__ float xs[kTile][kDepth + 1];
  __shared__ float weights[kTile][kDepth + 1];
  const int token = threadIdx.x / 16;
  const int row = threadIdx.x % 16;
  const int64_t first_token = blockIdx.x % ceil_div(product.tokens, kTile) * kTile;
  const int64_t first_row = blockIdx.x / ceil_div(product.tokens, kTile) * kTile;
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
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  const bool is_wide = product.depth % kWide == 0 && are_aligned(product.x, product.weight);
  if (!is_wide || product.depth == 0 || product.depth > INT32_MAX) {
    const int64_t tiles = ceil_div(product.tokens, kTile) * ceil_div(product.rows, kTile);
    return launch_blocks(queue, tiles, 0, float_kernel, product);
  }
  if (product.x_dtype != product.weight_dtype || product.x_dtype == DType::kFloat32) {
    return stream_floats(queue, product);
  }
  if (product.tokens <= kMostStreamedHalves) return stream_halves(queue, product);
  if (product.tokens <= 32) return multiply_tiles<32>(queue, product);
  if (product.tokens <= 64) return multiply_tiles<64>(queue, product);
  return multiply_tiles<kTile>(queue, product);
}

}  // namespace

OPKILN_KERNELS(_dense_linear, DenseLinearArgs) { op.kernel(Device::kCuda, dense_linear_cuda); }

}  // namespace opkiln::ops
