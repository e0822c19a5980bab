// Any scheme, dtypes and alignment, and the gradient. A few tokens take a warp for each row; more
// take tiles, which are expanded into shared memory.
#include <mma.h>

#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/vectors.cuh"
#include "ops/aqlm/cuda/kernels.cuh"
#include "ops/aqlm/cuda/operands.cuh"

namespace opkiln::ops::aqlm {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kRowTokens = 4;
constexpr int kMostRowTokens = 16;
constexpr int kTile = 128;
constexpr int kDepth = 32;

// Reads eight columns of a row, from a multiple of 8. What lies outside is zero.
struct Reader {
  Product product;
  int depth;  // The columns of x.
  bool has_wide_inputs;
  bool has_wide_entries;

  Reader(const Product& product, int depth)
      : product(product),
        depth(depth),
        has_wide_inputs(depth % 8 == 0 && are_aligned(product.x)),
        has_wide_entries(product.weight.in_group % 8 == 0 &&
                         are_aligned(product.weight.codebooks)) {}

  __device__ Eight inputs(int64_t token, int first) const {
    Eight values = {};
    if (token >= product.tokens || first >= depth) return values;
    if (has_wide_inputs) {
      add_eight(values, product.x, product.dtype, token * depth + first);
      return values;
    }
    return one_by_one(first, depth, [&](int k) {
      return load_float(product.x, product.dtype, token * depth + k);
    });
  }

  __device__ Eight weights(int row, int first) const {
    const AqlmWeight& weight = product.weight;
    Eight values = {};
    if (row >= weight.rows || first >= weight.columns) return values;
    if (!has_wide_entries)
      return one_by_one(first, weight.columns, [&](int k) { return weight.value(row, k); });
    const float scale = weight.scale(row);
    const int64_t code = weight.first_code(row, first / weight.in_group);
#pragma unroll 1
    for (int book = 0; book < weight.books; ++book) {
      const int64_t entry = weight.first_value(book, weight.entry(code + book), row);
      add_eight(values, weight.codebooks, weight.codebook_dtype, entry + first % weight.in_group);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] *= scale;
    return values;
  }

 private:
  // Shifts each value in, so that the loop needs neither unrolling nor an indexed array.
  template <class Read>
  __device__ static Eight one_by_one(int first, int end, const Read& read) {
    Eight values = {};
#pragma unroll 1
    for (int k = first; k < first + 8; ++k) {
#pragma unroll
      for (int i = 0; i < 7; ++i) values[i] = values[i + 1];
      values[7] = k < end ? read(k) : 0;
    }
    return values;
  }
};

__device__ void store(const Product& product, int outputs, int64_t token, int output, float sum) {
  if (token >= product.tokens || output >= outputs) return;
  store_float(product.y, product.dtype, token * outputs + output, sum + product.bias_of(output));
}

__global__ void __launch_bounds__(kThreads) row_kernel(const Reader reader) {
  const int lane = threadIdx.x % kWarpSize;
  const int row = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  const int first_token = blockIdx.y * kRowTokens;
  float sums[kRowTokens] = {};
  await_earlier_kernels();
  for (int first = 8 * lane; first < reader.depth; first += 8 * kWarpSize) {
    const Eight weights = reader.weights(row, first);
#pragma unroll
    for (int m = 0; m < kRowTokens; ++m) {
      if (first_token + m >= reader.product.tokens) break;
      const Eight inputs = reader.inputs(first_token + m, first);
      float dot = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) dot = fmaf(weights[i], inputs[i], dot);
      sums[m] += dot;
    }
  }
#pragma unroll
  for (int m = 0; m < kRowTokens; ++m) {
    const float sum = warp_sum(sums[m]);
    if (lane == 0) store(reader.product, reader.product.weight.rows, first_token + m, row, sum);
  }
}

// Both operands as [token or output][depth]. Sixteen more bytes keep rows in different banks.
template <class T>
struct Tiles {
  static constexpr int kStride = kDepth + 16 / sizeof(T);
  alignas(32) T inputs[kTile][kStride];
  alignas(32) T weights[kTile][kStride];
};

// On the tensor cores. A warp has 64 tokens and 32 outputs.
template <class T>
class Sums {
 public:
  __device__ Sums() {
#pragma unroll
    for (int i = 0; i < 8; ++i) nvcuda::wmma::fill_fragment(sums_[i], 0);
  }

  __device__ void add(const Tiles<T>& tiles) {
    using namespace nvcuda::wmma;
#pragma unroll
    for (int k = 0; k < kDepth; k += 16) {
      fragment<matrix_b, 16, 16, 16, T, col_major> weights[2];
#pragma unroll
      for (int j = 0; j < 2; ++j)
        load_matrix_sync(weights[j], &tiles.weights[output(j)][k], tiles.kStride);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        fragment<matrix_a, 16, 16, 16, T, row_major> inputs;
        load_matrix_sync(inputs, &tiles.inputs[token(i)][k], tiles.kStride);
#pragma unroll
        for (int j = 0; j < 2; ++j)
          mma_sync(sums_[2 * i + j], inputs, weights[j], sums_[2 * i + j]);
      }
    }
  }

  template <class Body>
  __device__ void for_each(Tiles<T>& spare, const Body& body) const {
    float* square = reinterpret_cast<float*>(&spare) + threadIdx.x / kWarpSize * 256;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      nvcuda::wmma::store_matrix_sync(square, sums_[i], 16, nvcuda::wmma::mem_row_major);
      __syncwarp();
#pragma unroll 1
      for (int at = threadIdx.x % kWarpSize; at < 256; at += kWarpSize) {
        body(token(i / 2) + at / 16, output(i % 2) + at % 16, square[at]);
      }
      __syncwarp();
    }
  }

 private:
  __device__ static int token(int i) { return threadIdx.x / kWarpSize / 4 * 64 + 16 * i; }
  __device__ static int output(int j) { return threadIdx.x / kWarpSize % 4 * 32 + 16 * j; }

  nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float> sums_[8];
};

// In float32. A thread has eight tokens and eight outputs, sixteen apart.
template <>
class Sums<float> {
 public:
  __device__ void add(const Tiles<float>& tiles) {
    using Four = Vector<float, 4>;
    float parts[64] = {};  // Short sums, so that rounding errors grow slowly with the depth.
#pragma unroll 1
    for (int k = 0; k < kDepth; k += 4) {
      Four weights[8];
#pragma unroll
      for (int j = 0; j < 8; ++j)
        weights[j] = reinterpret_cast<const Four&>(tiles.weights[output(j)][k]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const Four inputs = reinterpret_cast<const Four&>(tiles.inputs[token(i)][k]);
#pragma unroll
        for (int n = 0; n < 32; ++n) {
          parts[8 * i + n % 8] = fmaf(inputs[n / 8], weights[n % 8][n / 8], parts[8 * i + n % 8]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 64; ++i) sums_[i] += parts[i];
  }

  template <class Body>
  __device__ void for_each(Tiles<float>& /*spare*/, const Body& body) const {
#pragma unroll
    for (int i = 0; i < 64; ++i) body(token(i / 8), output(i % 8), sums_[i]);
  }

 private:
  __device__ static int token(int i) { return threadIdx.x / 16 + 16 * i; }
  __device__ static int output(int j) { return threadIdx.x % 16 + 16 * j; }

  float sums_[64] = {};
};

template <class T>
__device__ void put(T* target, const Eight& values) {
  Vector<T, 8> rounded;
#pragma unroll
  for (int i = 0; i < 8; ++i) rounded[i] = T(values[i]);
  *reinterpret_cast<Vector<T, 8>*>(target) = rounded;
}

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 2 : 1)
    tile_kernel(const Reader reader, int outputs, bool is_forward) {
  __shared__ Tiles<T> tiles;
  const int output_blocks = (outputs + kTile - 1) / kTile;
  const int first_output = blockIdx.x % output_blocks * kTile;
  const int64_t first_token = int64_t{blockIdx.x / output_blocks} * kTile;
  Sums<T> sums;
  await_earlier_kernels();
  for (int first = 0; first < reader.depth; first += kDepth) {
#pragma unroll 1
    for (int index = threadIdx.x; index < kTile * kDepth / 8; index += kThreads) {
      const int line = index / (kDepth / 8);
      const int k = index % (kDepth / 8) * 8;
      put(&tiles.inputs[line][k], reader.inputs(first_token + line, first + k));
      // A gradient sums down the weight's rows, so it transposes them as it stores them.
      const int row = is_forward ? line : index % kDepth;
      const int column = is_forward ? k : index / kDepth * 8;
      const Eight weights = reader.weights((is_forward ? first_output : first) + row,
                                           (is_forward ? first : first_output) + column);
      if (is_forward) {
        put(&tiles.weights[row][column], weights);
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) tiles.weights[column + i][row] = T(weights[i]);
      }
    }
    __syncthreads();
    sums.add(tiles);
    __syncthreads();
  }
  sums.for_each(tiles, [&](int token, int output, float sum) {
    store(reader.product, outputs, first_token + token, first_output + output, sum);
  });
}

Status multiply_tiles(const Queue& queue, const Product& product, bool is_forward) {
  const AqlmWeight& weight = product.weight;
  const int outputs = is_forward ? weight.rows : weight.columns;
  // A weight of another dtype may lie outside float16's range.
  const bool fits_half = weight.codebook_dtype == DType::kFloat16;
  auto* kernel = tile_kernel<float>;
  if (product.dtype == DType::kFloat16 && fits_half) kernel = tile_kernel<__half>;
  if (product.dtype == DType::kBFloat16) kernel = tile_kernel<__nv_bfloat16>;
  const auto blocks =
      static_cast<unsigned>(ceil_div(outputs, kTile) * ceil_div(product.tokens, kTile));
  return queue.launch({blocks, kThreads}, kernel,
                      Reader(product, is_forward ? weight.columns : weight.rows), outputs,
                      is_forward);
}

}  // namespace

Status general_forward(const Queue& queue, const Product& product) {
  if (product.tokens > kMostRowTokens) return multiply_tiles(queue, product, true);
  const dim3 blocks(ceil_div(product.weight.rows, kWarps), ceil_div(product.tokens, kRowTokens));
  return queue.launch({blocks, kThreads}, row_kernel, Reader(product, product.weight.columns));
}

Status general_backward(const Queue& queue, const Product& product) {
  return multiply_tiles(queue, product, false);
}

}  // namespace opkiln::ops::aqlm
