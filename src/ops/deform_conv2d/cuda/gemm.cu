#include "kernels/cuda/mma.cuh"
#include "ops/deform_conv2d/cuda/gemm.cuh"

namespace opkiln::ops::deform {
namespace {

// A block takes a tile of 64 or 128 rows by kColumns, with its warps in two rows of four.
constexpr int kThreads = 256;
constexpr int kColumns = 128;
constexpr int kMostRows = 128;
constexpr int kStages = 3;
constexpr int kPackets = 8;  // Of 16 bytes, in each row of a stage.

// One column of one group's results.
template <class Real>
struct Column {
  __device__ Column(const Results& results, int rows, int group, int column)
      : results(results),
        first(group * results.group_stride + column / results.run * results.run_stride +
              column % results.run),
        first_bias(int64_t{group} * rows) {}

  __device__ void finish(int row, Real sum) const {
    const int64_t index = first + row * results.row_stride;
    if (results.earlier != nullptr) sum += static_cast<const Real*>(results.earlier)[index];
    if constexpr (std::is_same_v<Real, double>) {
      if (results.bias != nullptr) sum += static_cast<const Real*>(results.bias)[first_bias + row];
      static_cast<Real*>(results.data)[index] = sum;
    } else {
      if (results.bias != nullptr) sum += load_float(results.bias, results.dtype, first_bias + row);
      store_float(results.data, results.dtype, index, sum);
    }
  }

  const Results& results;
  int64_t first;
  int64_t first_bias;
};

// A float32 is its nearest TF32 value and a remainder. The two products of a remainder with a whole
// value are so small that bfloat16 does for them, and then one instruction takes both.
struct Split {
  __device__ Split(uint32_t word, bool remainder_first) : high((word + 0x1000U) & 0xffffe000U) {
    const float whole = bit_cast<float>(word);
    const float rest = whole - bit_cast<float>(high);
    pair = cuda::round_pair<__nv_bfloat16>(remainder_first ? float2{rest, whole}
                                                           : float2{whole, rest});
  }

  uint32_t high;
  uint32_t pair;
};

__device__ void mma_tf32(float* sums, uint4 a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// 16 rows by 32 columns, over 32 bytes of depth. Both types have one layout of words.
template <class T>
__device__ void multiply_fragments(float (&sums)[4][4], uint4 a, const uint4 (&b)[2]) {
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    const uint32_t b0 = cuda::word_of(b[n / 2], n % 2 * 2);
    const uint32_t b1 = cuda::word_of(b[n / 2], n % 2 * 2 + 1);
    if constexpr (std::is_same_v<T, float>) {
      const Split x[] = {{a.x, true}, {a.y, true}, {a.z, true}, {a.w, true}};
      const Split y[] = {{b0, false}, {b1, false}};
      cuda::mma<__nv_bfloat16>(sums[n], {{x[0].pair, x[1].pair, x[2].pair, x[3].pair}}, y[0].pair,
                               y[1].pair);
      mma_tf32(sums[n], {x[0].high, x[1].high, x[2].high, x[3].high}, y[0].high, y[1].high);
    } else {
      cuda::mma<T>(sums[n], {{a.x, a.y, a.z, a.w}}, b0, b1);
    }
  }
}

// The swizzle puts a packet of eight neighbouring rows in different banks.
__device__ int slot_of(int row, int packet) { return row * kPackets + (packet ^ row % 8); }

// This thread's share of copying Rows rows of an operand to each stage.
template <class T, int Rows>
struct Copier {
  static constexpr int kRowsAtOnce = kThreads / kPackets;

  __device__ Copier(const Operand& operand, int group, int first_row)
      : safe(operand.data),
        first(static_cast<const T*>(operand.data) + group * operand.group_stride +
              (first_row + threadIdx.x / kPackets) * operand.row_stride),
        stride(kRowsAtOnce * operand.row_stride),
        rows(operand.rows - first_row - threadIdx.x / kPackets) {}

  __device__ void copy(uint4* stage, int at, bool is_inside) const {
#pragma unroll
    for (int i = 0; i < Rows / kRowsAtOnce; ++i) {
      const bool exists = is_inside && i * kRowsAtOnce < rows;
      const int slot = slot_of(i * kRowsAtOnce + threadIdx.x / kPackets, threadIdx.x % kPackets);
      cuda::copy_async(stage + slot, exists ? first + i * stride + at : safe, exists);
    }
  }

  const void* safe;
  const T* first;
  int64_t stride;
  int rows;
};

constexpr int shared_bytes(int rows) { return kStages * (rows + kColumns) * kPackets * 16; }

// Blocks along y each take `steps` stages of the depth, and give the results of a group of their
// own.
template <class T, int Rows>
__global__ void __launch_bounds__(kThreads, sizeof(T) * Rows > 256 ? 1 : 2)
    multiply_tiles(Product product, Results results, int steps) {
  extern __shared__ uint4 stages[];
  constexpr int kStageSlots = (Rows + kColumns) * kPackets;
  constexpr int kPacket = 16 / sizeof(T);
  constexpr int kStep = kPackets * kPacket;
  constexpr int kFragments = Rows / 32;
  const int tiles_down = (product.a.rows + Rows - 1) / Rows;
  const int tiles_across = (product.b.rows + kColumns - 1) / kColumns;
  const int first_row = blockIdx.x % tiles_down * Rows;
  const int first_column = blockIdx.x / tiles_down % tiles_across * kColumns;
  const int group = blockIdx.x / tiles_down / tiles_across;
  const int begin = blockIdx.y * steps * kStep;
  const int end = min(begin + steps * kStep, product.depth);
  const Copier<T, Rows> a(product.a, group, first_row);
  const Copier<T, kColumns> b(product.b, group, first_column);
  const auto fill = [&](int stage, int depth) {
    if (depth < end) {
      const int at = depth + threadIdx.x % kPackets * kPacket;
      a.copy(stages + stage * kStageSlots, at, at < end);
      b.copy(stages + stage * kStageSlots + Rows * kPackets, at, at < end);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  cuda::await_earlier_kernels();
#pragma unroll
  for (int stage = 0; stage + 1 < kStages; ++stage) fill(stage, begin + stage * kStep);

  const int lane = threadIdx.x % cuda::kWarpSize;
  const int warp_row = threadIdx.x / 128 * (Rows / 2);
  const int warp_column = threadIdx.x / cuda::kWarpSize % 4 * 32;
  float sums[kFragments][4][4] = {};
  for (int depth = begin, stage = 0; depth < end; depth += kStep, stage = (stage + 1) % kStages) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
    __syncthreads();
    fill((stage + kStages - 1) % kStages, depth + (kStages - 1) * kStep);
    const uint4* rows = stages + stage * kStageSlots;
    // Tensor cores truncate, so a long sum would drift toward zero by more than float32 rounds.
    constexpr bool kAddsStages = std::is_same_v<T, float>;
    float part[kFragments][4][4] = {};
#pragma unroll
    for (int packet = 0; packet < kPackets; packet += 2) {
      uint4 columns[2];
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const int row = Rows + warp_column + 16 * n + lane / 16 * 8 + lane % 8;
        columns[n] = cuda::load_matrices(rows + slot_of(row, packet + lane / 8 % 2));
      }
#pragma unroll
      for (int m = 0; m < kFragments; ++m) {
        const int slot = slot_of(warp_row + 16 * m + lane % 16, packet + lane / 16);
        multiply_fragments<T>(kAddsStages ? part[m] : sums[m], cuda::load_matrices(rows + slot),
                              columns);
      }
    }
#pragma unroll
    for (int i = 0; i < (kAddsStages ? kFragments * 16 : 0); ++i) {
      sums[i / 16][i / 4 % 4][i % 4] += part[i / 16][i / 4 % 4][i % 4];
    }
  }

  // Through shared memory, so that a warp writes neighbouring columns.
  constexpr int kPitch = kColumns + 8;
  static_assert(Rows * kPitch * sizeof(float) <= shared_bytes(Rows));
  auto* tile = reinterpret_cast<float*>(stages);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kFragments * 8; ++i) {
    const float* pair = sums[i / 8][i / 2 % 4] + i % 2 * 2;
    const int row = warp_row + i / 8 * 16 + i % 2 * 8 + lane / 4;
    const int column = warp_column + i / 2 % 4 * 8 + lane % 4 * 2;
    *reinterpret_cast<float2*>(tile + row * kPitch + column) = {pair[0], pair[1]};
  }
  __syncthreads();
  const int own = threadIdx.x % kColumns;
  if (first_column + own >= product.b.rows) return;
  const Column<float> column(results, product.a.rows, blockIdx.y * product.groups + group,
                             first_column + own);
  const int rows = min(Rows, product.a.rows - first_row);
#pragma unroll 4
  for (int row = threadIdx.x / kColumns; row < rows; row += kThreads / kColumns) {
    column.finish(first_row + row, tile[row * kPitch + own]);
  }
}

// There are few results, or the depth would not have been cut.
__global__ void __launch_bounds__(kThreads)
    add_parts(Product product, Results results, const float* parts, int count) {
  cuda::await_earlier_kernels();
  const int total = product.groups * product.a.rows * product.b.rows;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= total) return;
  float sum = 0;
#pragma unroll 4
  for (int part = 0; part < count; ++part) sum += parts[part * total + index];
  const int row = index / product.b.rows;
  Column<float>(results, product.a.rows, row / product.a.rows, index % product.b.rows)
      .finish(row % product.a.rows, sum);
}

// float64 is for checking, so a thread takes each result.
__global__ void __launch_bounds__(kThreads)
    multiply_doubles(Product product, Results results, int64_t total) {
  cuda::await_earlier_kernels();
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < total;
       index += int64_t{gridDim.x} * kThreads) {
    const int column = index % product.b.rows;
    const int row = index / product.b.rows % product.a.rows;
    const int group = index / product.b.rows / product.a.rows;
    const auto row_of = [&](const Operand& operand, int at) {
      return static_cast<const double*>(operand.data) + group * operand.group_stride +
             at * operand.row_stride;
    };
    const double* a = row_of(product.a, row);
    const double* b = row_of(product.b, column);
    double sum = 0;
    for (int at = 0; at < product.depth; ++at) sum += a[at] * b[at];
    Column<double>(results, product.a.rows, group, column).finish(row, sum);
  }
}

template <int Rows>
auto kernel_for(DType dtype) {
  if (dtype == DType::kFloat32) return multiply_tiles<float, Rows>;
  return cuda::visit_half(dtype, [](auto zero) { return multiply_tiles<decltype(zero), Rows>; });
}

}  // namespace

Status Gemm::multiply(const Product& product, const Results& results) {
  const int64_t group_results = int64_t{product.a.rows} * product.b.rows;
  const int64_t total = product.groups * group_results;
  if (total == 0) return Status::success();
  if (product.dtype == DType::kFloat64) {
    return queue_.launch({cuda::blocks_for(total, kThreads), kThreads}, multiply_doubles, product,
                         results, total);
  }
  const int rows = product.a.rows <= 64 ? 64 : kMostRows;
  const auto kernel = (rows == 64 ? kernel_for<64> : kernel_for<kMostRows>)(product.dtype);
  const int64_t tiles =
      product.groups * ceil_div(product.a.rows, rows) * ceil_div(product.b.rows, kColumns);
  OPKILN_REQUIRE(tiles <= INT32_MAX, "the convolution is too large for one launch");

  // With too few tiles to fill the GPU, several blocks share each one's depth.
  constexpr int kFewestSteps = 4;
  const cuda::Gpu& gpu = queue_.features.gpu;
  const int places = gpu.multiprocessors;
  const int64_t all_steps = ceil_div(product.depth * size_of(product.dtype), kPackets * 16);
  const int64_t wanted = std::max<int64_t>(std::min(places / tiles, all_steps / kFewestSteps), 1);
  const auto steps = static_cast<int>(ceil_div(all_steps, wanted));
  const auto count = static_cast<int>(wanted == 1 ? 1 : ceil_div(all_steps, steps));
  cuda::Launch shape = {dim3(tiles, count), kThreads, shared_bytes(rows)};
  // Blocks that start early go where there is room first, which would put two on a multiprocessor
  // and leave others idle.
  if (tiles * count <= gpu.multiprocessors) {
    shape.shared_bytes = std::max(shape.shared_bytes, cuda::shared_bytes_each(gpu, 2) + 1024);
  }
  if (count == 1) return queue_.launch(shape, kernel, product, results, steps);

  if (parts_ == nullptr) OPKILN_TRY(queue_.context.scratch(parts_, places * kMostRows * kColumns));
  const Results parts = {parts_, DType::kFloat32, group_results, product.b.rows};
  OPKILN_TRY(queue_.launch(shape, kernel, product, parts, steps));
  return queue_.launch({cuda::blocks_for(total, kThreads), kThreads}, add_parts, product, results,
                       parts_, count);
}

}  // namespace opkiln::ops::deform
