// Flash attention. A block takes 64 queries of one head, and streams keys and values through two
// stages of shared memory. If that makes few blocks, several share the keys, and a second kernel
// merges their results.
#include <algorithm>

#include "kernels/cuda/features.cuh"
#include "ops/sdpa/query_rows.cuh"

namespace opkiln::ops {
namespace {

using namespace flash;

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kBlockRows = kWarps * kWarpRows;
constexpr int kLargestSize = 128;  // A larger head is taken in parts.

struct Plan {
  int row_blocks;
  float scale;      // Of the scores, to powers of two.
  bool is_aligned;  // Every head of every row starts and ends at a multiple of 16 bytes.
  // Each split leaves its mix, [head][query][split][value_size], with its peak and total.
  int splits = 1;
  float* mixes = nullptr;
  float2* softmaxes = nullptr;
};

template <class T, int Size>
struct Panels {
  static constexpr int kKeys = Size * sizeof(T) > 256 ? 32 : 64;

  PanelRow<T, Size> queries[kBlockRows];
  PanelRow<T, Size> keys[2][kKeys];
  PanelRow<T, Size> values[2][kKeys];
};

// A head's rows from some column on.
template <class T>
struct Matrix {
  const T* data;
  int64_t pitch;
  int rows;
  int columns;

  __device__ Matrix(const TensorView& tensor, HeadRows head, int64_t count, int64_t size)
      : data(tensor.as<T>() + head.first), pitch(head.pitch), rows(count), columns(size) {}

  // Starts filling a panel, with zeros where the matrix has ended.
  template <int Rows, int Stride>
  __device__ void start_loading(T (&panel)[Rows][Stride], int first_row, int first_column,
                                bool is_aligned) const {
    constexpr int kCount = 16 / sizeof(T);
    constexpr int kCopies = Stride / kCount - 1;  // Of a row.
    const int own_row = threadIdx.x / kCopies;
    const int column = threadIdx.x % kCopies * kCount;
    const int columns_left = columns - first_column - column;
    const T* source = data + (first_row + own_row) * pitch + first_column + column;
    if (is_aligned) {
#pragma unroll
      for (int row = 0; row < Rows; row += kThreads / kCopies) {
        const bool inside = first_row + own_row + row < rows && columns_left > 0;
        copy_async(&panel[own_row + row][column], inside ? source + row * pitch : data, inside);
      }
      return;
    }
#pragma unroll 1
    for (int row = 0; row < Rows; row += kThreads / kCopies) {
      Vector<T, kCount> values = {};
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (first_row + own_row + row < rows && i < columns_left)
          values[i] = source[row * pitch + i];
      }
      reinterpret_cast<Vector<T, kCount>&>(panel[own_row + row][column]) = values;
    }
  }
};

// The grid is [head and row block][part of the values][split].
template <class T, int Size>
__global__ void __launch_bounds__(kThreads)
    sdpa_kernel(const __grid_constant__ SdpaArgs args, const Plan plan) {
  constexpr int kKeys = Panels<T, Size>::kKeys;
  extern __shared__ uint4 shared[];
  auto& panels = *reinterpret_cast<Panels<T, Size>*>(shared);
  const int head_index = blockIdx.x / plan.row_blocks;
  const Head head(args, head_index);
  const Matrix<T> queries(args.query, head.query, args.queries(), args.head_size);
  // Under a causal mask the last rows see the most, so they start first.
  const int first_row = (plan.row_blocks - 1 - blockIdx.x % plan.row_blocks) * kBlockRows;
  const int64_t seen = args.keys_for(min(first_row + kBlockRows, queries.rows) - 1);
  const Matrix<T> keys(args.key, head.key, seen, args.head_size);
  const Matrix<T> values(args.value, head.value, seen, args.value_size);
  const int first_feature = blockIdx.y * Size;
  const int tiles_each = ((keys.rows + kKeys - 1) / kKeys + plan.splits - 1) / plan.splits;
  const int begin = blockIdx.z * tiles_each * kKeys;
  const int end = min(begin + tiles_each * kKeys, keys.rows);
  const int warp_row = threadIdx.x / kWarpSize * kWarpRows;
  const int own_row = first_row + warp_row + threadIdx.x % kWarpSize / 4;
  const int own_key = threadIdx.x % 4 * 2;
  const auto start_loading = [&](int stage, int first_key) {
    keys.start_loading(panels.keys[stage], first_key, 0, plan.is_aligned);
    values.start_loading(panels.values[stage], first_key, first_feature, plan.is_aligned);
  };

  await_earlier_kernels();
  if (begin < end) {
    queries.start_loading(panels.queries, first_row, 0, plan.is_aligned);
    start_loading(0, begin);
  }
  QueryRows<T, Size> rows;
#pragma unroll 1
  for (int first_key = begin, stage = 0; first_key < end; first_key += kKeys, stage ^= 1) {
    await_copies();
    __syncthreads();
    if (first_key + kKeys < end) start_loading(stage ^ 1, first_key + kKeys);
    Scores<kKeys> scores;
    const bool has_parts = Size == kLargestSize && keys.columns > Size;
#pragma unroll 1
    for (int column = 0; column < (has_parts ? keys.columns : 1); column += Size) {
      if (has_parts) {
        __syncthreads();
        queries.start_loading(panels.queries, first_row, column, plan.is_aligned);
        keys.start_loading(panels.keys[stage], first_key, column, plan.is_aligned);
        await_copies();
        __syncthreads();
      }
      scores.template add_dots<T, Size>(panels.queries + warp_row, panels.keys[stage]);
    }
    const int first = first_key + own_key;
    if (args.mask) {
      const auto place = [&](int row) { return head.mask[min(row, queries.rows - 1)] + first; };
      scores.scale_and_mask(plan.scale, *args.mask, {place(own_row), place(own_row + 8)},
                            end - first);
    } else {
      scores.for_each([&](float& score, int, int) { score *= plan.scale; });
    }
    if (first_key + kKeys > (args.causal ? min(first_row + warp_row, end) : end)) {
      scores.for_each([&](float& score, int e, int key) {
        const int limit = args.causal ? min(own_row + 8 * e + 1, end) : end;
        if (key >= limit - first) score = -INFINITY;
      });
    }
    rows.add(scores, panels.values[stage]);
  }

#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const float total = warp_sum<4>(rows.totals[e]);
    const int row = own_row + 8 * e;
    const int count = values.columns - first_feature;
    if (row >= queries.rows) continue;
    if (plan.splits == 1) {
      // Without a weight the mix is zero.
      const float factor = total == 0 ? args.masked_result() : 1 / total;
      rows.store(e, factor, args.y.as<T>() + head.y[row] + first_feature, count, plan.is_aligned);
    } else {
      const int64_t at = (int64_t{head_index} * queries.rows + row) * plan.splits + blockIdx.z;
      if (own_key == 0 && first_feature == 0) plan.softmaxes[at] = {rows.peaks[e], total};
      rows.store(e, 1, plan.mixes + at * values.columns + first_feature, count, plan.is_aligned);
    }
  }
}

// A warp for each query of each head, and a lane for each split's weight.
__global__ void __launch_bounds__(kThreads)
    merge_kernel(const __grid_constant__ SdpaArgs args, const Plan plan) {
  const int index = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const auto queries = static_cast<int>(args.queries());
  const auto heads = static_cast<int>(args.heads);
  const int head = index / queries;
  const int64_t row = int64_t{head / heads} * queries + index % queries;
  const int64_t target = (row * heads + head % heads) * args.value_size;
  await_earlier_kernels();
  if (head >= args.batches() * heads) return;
  const int64_t first = int64_t{index} * plan.splits;
  const float2 softmax = lane < plan.splits ? plan.softmaxes[first + lane] : float2{-INFINITY, 0};
  const float weight = power_of_two(softmax.x - warp_max(softmax.x));
  const float total = warp_sum(weight * softmax.y);
  for (int done = 0; done < args.value_size; done += 2 * kWarpSize) {
    float sums[2] = {};
#pragma unroll 4
    for (int split = 0; split < plan.splits; ++split) {
      const float* mix = plan.mixes + (first + split) * args.value_size;
      const float share = __shfl_sync(kAllLanes, weight, split);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int feature = done + i * kWarpSize + lane;
        sums[i] = fmaf(share, feature < args.value_size ? mix[feature] : 0, sums[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int feature = done + i * kWarpSize + lane;
      if (feature >= args.value_size) break;
      store_float(args.y.data, args.y.dtype, target + feature,
                  total == 0 ? args.masked_result() : sums[i] / total);
    }
  }
}

template <class T, int Size>
Status attend(const Queue& queue, const SdpaArgs& args, Plan plan) {
  constexpr int kFewestTilesEach = 3;
  constexpr int kBlocksEach = 3;  // That keep a multiprocessor busy.
  const int64_t heads = args.batches() * args.heads;
  const int64_t parts = ceil_div(args.value_size, Size);
  const int64_t blocks = heads * plan.row_blocks;
  const int64_t tiles = ceil_div(args.keys_for(args.queries() - 1), Panels<T, Size>::kKeys);
  const int64_t wanted = kBlocksEach * queue.features.gpu.multiprocessors / (blocks * parts);
  plan.splits = std::clamp<int64_t>(std::min(wanted, tiles / kFewestTilesEach), 1, kWarpSize);
  const int64_t rows = heads * args.queries();
  if (plan.splits > 1) {
    OPKILN_TRY(queue.context.scratch(plan.mixes, rows * plan.splits * args.value_size));
    OPKILN_TRY(queue.context.scratch(plan.softmaxes, rows * plan.splits));
  }
  OPKILN_TRY(queue.launch({dim3(blocks, parts, plan.splits), kThreads, sizeof(Panels<T, Size>)},
                          sdpa_kernel<T, Size>, args, plan));
  if (plan.splits == 1) return Status::success();
  return queue.launch({dim3(ceil_div(rows, kWarps)), kThreads}, merge_kernel, args, plan);
}

bool is_aligned(const SdpaArgs& args) {
  const int64_t counts = args.query.size(-1) | args.key.size(-1) | args.value.size(-1) |
                         args.query_start | args.key_start | args.value_start | args.head_size |
                         args.value_size;
  return counts * size_of(args.y.dtype) % 16 == 0 &&
         are_aligned(args.query.data, args.key.data, args.value.data, args.y.data);
}

Status sdpa_cuda(const SdpaArgs& args, Context& context) {
  if (args.y.numel() == 0) return Status::success();
  const int64_t row_blocks = ceil_div(args.queries(), kBlockRows);
  OPKILN_REQUIRE(std::max({args.queries(), args.keys(),
                           args.batches() * args.heads * row_blocks}) <= INT32_MAX / 2,
                 "on CUDA, query and key must have fewer than 2^30 tokens and heads");
  const Plan plan{static_cast<int>(row_blocks), static_cast<float>(args.scale * M_LOG2E),
                  is_aligned(args)};
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  const auto attend_in = [&](auto zero) {
    using T = decltype(zero);
    const int64_t size = std::max(args.head_size, args.value_size);
    if (size <= 32) return attend<T, 32>(queue, args, plan);
    return size <= 64 ? attend<T, 64>(queue, args, plan)
                      : attend<T, kLargestSize>(queue, args, plan);
  };
  return args.y.dtype == DType::kFloat32 ? attend_in(float{}) : visit_half(args.y.dtype, attend_in);
}

}  // namespace

OPKILN_KERNELS(_sdpa, SdpaArgs) { op.kernel(Device::kCuda, sdpa_cuda); }

}  // namespace opkiln::ops
