// Flash attention. A block takes 64 queries of one head, and streams keys and values through two
// stages of shared memory. If that makes few blocks, several share the keys, and a second kernel
// merges their results.
#include <algorithm>

#include "kernels/cuda/features.cuh"
#include "ops/sdpa/products.cuh"
#include "ops/sdpa/query_rows.cuh"
#include "ops/sdpa/sdpa.h"

namespace opkiln::ops {
namespace {

using namespace flash;

constexpr int kLargestSize = 128;  // A larger head is taken in parts.

// A tensor's heads. Strides are in elements.
struct Heads {
  void* data;
  int64_t first;
  int64_t batch_stride;
  int64_t head_stride;
  int64_t pitch;

  // `group` is how many of the queries' heads share one.
  Heads(const SdpaArgs& args, void* tensor, HeadRows Head::*rows, int64_t group = 1)
      : data(tensor),
        first((Head(args, 0).*rows).first),
        batch_stride((Head(args, args.heads).*rows).first - first),
        head_stride((Head(args, group).*rows).first - first),
        pitch((Head(args, 0).*rows).pitch) {}

  __device__ int64_t at(int batch, int head, int row = 0) const {
    return first + batch * batch_stride + head * head_stride + row * pitch;
  }
};

struct Problem {
  Heads query;
  Heads key;
  Heads value;
  Heads mask;
  Heads y;
  DType dtype;
  DType mask_dtype;
  int batches;
  int heads;
  int group;
  int queries;
  int keys;
  int head_size;
  int value_size;
  float scale;  // Of the scores, to powers of two.
  float masked_result;
  bool causal;
  bool is_aligned;  // Every head of every row starts and ends at a multiple of 16 bytes.
  // Each split leaves its mix, [head][query][split][value_size], with its peak and total.
  int splits = 1;
  float* mixes = nullptr;
  float2* softmaxes = nullptr;
};

// A mask of padding has one row for all queries, and leaves most tiles as they are. A warp finds
// that out with two loads, where applying it takes 32.
__device__ bool is_tile_unmasked(const Problem& problem, int64_t row, int begin, int end) {
  if (problem.mask.pitch != 0) return false;
  const int lane = threadIdx.x % kWarpSize;
  const int64_t low = row + min(begin + lane, end - 1);
  const int64_t high = row + min(begin + kWarpSize + lane, end - 1);
  const auto both_are = [&](auto plain, uint32_t bits) {
    const auto* cells = static_cast<const decltype(plain)*>(problem.mask.data);
    return __all_sync(kAllLanes, (((cells[low] ^ plain) | (cells[high] ^ plain)) & bits) == 0);
  };
  // A float mask is often zero times a negative number, so either zero counts.
  if (problem.mask_dtype == DType::kBool) return both_are(uint8_t{1}, UINT8_MAX);
  return problem.mask_dtype == DType::kFloat32 ? both_are(uint32_t{0}, INT32_MAX)
                                               : both_are(uint16_t{0}, INT16_MAX);
}

template <class Products>
struct Panels {
  typename Products::template Panel<kBlockRows> queries;
  typename Products::template Panel<Products::kKeys> keys[2];
  typename Products::template Panel<Products::kKeys> values[2];
};

template <class Products>
__device__ void attend_block(const Problem& problem, Panels<Products>& panels) {
  using T = typename Products::T;
  constexpr int kSize = Products::kSize;
  constexpr int kKeys = Products::kKeys;
  // Under a causal mask the last rows see the most, so those of all heads start first. Otherwise
  // the blocks that read the same keys run together.
  const unsigned row_blocks = (problem.queries + kBlockRows - 1) / kBlockRows;
  const unsigned inner = problem.causal ? problem.batches * problem.heads : row_blocks;
  const unsigned head_index = problem.causal ? blockIdx.x % inner : blockIdx.x / inner;
  const int first_row =
      kBlockRows * (problem.causal ? row_blocks - 1 - blockIdx.x / inner : blockIdx.x % inner);
  const int batch = head_index / problem.heads;
  const unsigned head = head_index % problem.heads;
  const int first_feature = blockIdx.y * kSize;
  const int seen = problem.causal ? min(min(first_row + kBlockRows, problem.queries), problem.keys)
                                  : problem.keys;
  const unsigned tiles_each = ((seen + kKeys - 1U) / kKeys + gridDim.z - 1) / gridDim.z;
  const int begin = blockIdx.z * tiles_each * kKeys;
  const int end = min(static_cast<int>(begin + tiles_each * kKeys), seen);
  const auto source_of = [&](const Heads& heads, int own, int rows, int first_column, int columns) {
    return PanelSource<T, kSize>(
        static_cast<const T*>(heads.data) + heads.at(batch, own) + first_column, heads.pitch, rows,
        columns - first_column, problem.is_aligned);
  };
  const auto queries = source_of(problem.query, head, problem.queries, 0, problem.head_size);
  const auto keys = source_of(problem.key, head / problem.group, end, 0, problem.head_size);
  const auto values =
      source_of(problem.value, head / problem.group, end, first_feature, problem.value_size);
  const int warp_row = threadIdx.x / kWarpSize * kWarpRows;
  const int own_row = first_row + warp_row + threadIdx.x % kWarpSize / 4;
  const int own_key = threadIdx.x % 4 * 2;
  const int team_row = warp_row / Products::kRowsTogether * Products::kRowsTogether;
  const bool has_rows = first_row + team_row < problem.queries;
  const bool has_parts = kSize == kLargestSize && problem.head_size > kSize;
  const auto await_panels = [] {
    await_copies();
    Products::publish_panels();
    __syncthreads();
  };

  await_earlier_kernels();
  if (begin < end) {
    queries.start_loading(panels.queries, first_row);
    keys.start_loading(panels.keys[0], begin);
    values.start_loading(panels.values[0], begin);
  }
  QueryRows<kSize> rows;
#pragma unroll 1
  for (int first_key = begin, stage = 0; first_key < end; first_key += kKeys, stage ^= 1) {
    await_panels();
    if (first_key + kKeys < end) {
      keys.start_loading(panels.keys[stage ^ 1], first_key + kKeys);
      values.start_loading(panels.values[stage ^ 1], first_key + kKeys);
    }
    if (!has_rows && !has_parts) continue;
    const bool has_mask =
        problem.mask.data != nullptr && !is_tile_unmasked(problem, problem.mask.at(batch, head),
                                                          first_key, min(first_key + kKeys, end));
    Scores<kKeys> scores;
#pragma unroll 1
    for (int column = 0; column < (has_parts ? problem.head_size : 1); column += kSize) {
      if (has_parts) {
        __syncthreads();
        queries.start_loading(panels.queries, first_row, column);
        keys.start_loading(panels.keys[stage], first_key, column);
        await_panels();
      }
      Products::add_dots(scores.values, panels.queries, panels.keys[stage]);
    }
    scores.for_each([&](float& score, int, int) { score *= problem.scale; });
    const int first = first_key + own_key;
    if (has_mask) {
      const auto place = [&](int row) {
        return problem.mask.at(batch, head, min(row, problem.queries - 1)) + first;
      };
      scores.add_mask(problem.mask.data, problem.mask_dtype, {place(own_row), place(own_row + 8)},
                      end - first);
    }
    if (first_key + kKeys > (problem.causal ? min(first_row + warp_row, end) : end)) {
      scores.for_each([&](float& score, int e, int key) {
        const int limit = problem.causal ? min(own_row + 8 * e + 1, end) : end;
        if (key >= limit - first) score = -INFINITY;
      });
    }
    rows.weigh(scores);
    Products::add_values(rows.mixes, scores.values, panels.values[stage]);
  }

  const int count = problem.value_size - first_feature;
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const float total = warp_sum<4>(rows.totals[e]);
    const int row = own_row + 8 * e;
    if (row >= problem.queries) continue;
    if (problem.splits == 1) {
      // Without a weight the mix is zero.
      const float factor = total == 0 ? problem.masked_result : __fdividef(1, total);
      T* target = static_cast<T*>(problem.y.data) + problem.y.at(batch, head, row);
      rows.store(e, factor, target + first_feature, count, problem.is_aligned);
    } else {
      const int64_t at =
          (int64_t{head_index} * problem.queries + row) * problem.splits + blockIdx.z;
      if (own_key == 0 && first_feature == 0) problem.softmaxes[at] = {rows.peaks[e], total};
      float* target = problem.mixes + at * problem.value_size;
      rows.store(e, 1, target + first_feature, count, problem.is_aligned);
    }
  }
}

// The grid is [head and row block][part of the values][split].
template <class Products>
__global__ void __launch_bounds__(kThreads, Products::kResidentBlocks)
    sdpa_kernel(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(1024) uint8_t shared[];
  if constexpr (Products::kIsCompiled)
    attend_block(problem, *reinterpret_cast<Panels<Products>*>(shared));
}

// A warp for each query of each head, and a lane for each split's weight.
__global__ void __launch_bounds__(kWarps* kWarpSize) merge_kernel(const Problem problem) {
  const int index = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int head = index / problem.queries;
  const int64_t target =
      problem.y.at(head / problem.heads, head % problem.heads, index % problem.queries);
  const int width = problem.value_size;
  await_earlier_kernels();
  if (head >= problem.batches * problem.heads) return;
  const int64_t first = int64_t{index} * problem.splits;
  const float2 softmax =
      lane < problem.splits ? problem.softmaxes[first + lane] : float2{-INFINITY, 0};
  const float weight = power_of_two(softmax.x - warp_max(softmax.x));
  const float total = warp_sum(weight * softmax.y);
  for (int done = 0; done < width; done += 2 * kWarpSize) {
    float sums[2] = {};
#pragma unroll 4
    for (int split = 0; split < problem.splits; ++split) {
      const float* mix = problem.mixes + (first + split) * width;
      const float share = __shfl_sync(kAllLanes, weight, split);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        sums[i] = fmaf(share, mix[min(done + i * kWarpSize + lane, width - 1)], sums[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int feature = done + i * kWarpSize + lane;
      if (feature >= width) break;
      store_float(problem.y.data, problem.dtype, target + feature,
                  total == 0 ? problem.masked_result : sums[i] / total);
    }
  }
}

// A tile takes three times as long in float32, so fewer of them repay the merge.
int splits_for(int64_t blocks, int64_t tiles, bool is_float32, const Gpu& gpu) {
  const int tiles_each = is_float32 ? 1 : 2;
  if (tiles < 4 * tiles_each) return 1;
  const int64_t wanted = (is_float32 ? 5 : 4) * gpu.multiprocessors / blocks;
  const int64_t most = std::clamp<int64_t>(std::min(wanted, tiles / tiles_each), 1, kWarpSize);
  return static_cast<int>(ceil_div(tiles, ceil_div(tiles, most)));
}

template <class Products>
Status attend(const Queue& queue, Problem problem) {
  const int64_t heads = problem.batches * problem.heads;
  const int64_t parts = ceil_div(problem.value_size, Products::kSize);
  const int64_t blocks = heads * ceil_div(problem.queries, kBlockRows);
  const int keys = problem.causal ? std::min(problem.keys, problem.queries) : problem.keys;
  problem.splits = splits_for(blocks * parts, ceil_div(keys, Products::kKeys),
                              std::is_same_v<typename Products::T, float>, queue.features.gpu);
  const int64_t rows = heads * problem.queries;
  if (problem.splits > 1) {
    OPKILN_TRY(queue.context.scratch(problem.mixes, rows * problem.splits * problem.value_size));
    OPKILN_TRY(queue.context.scratch(problem.softmaxes, rows * problem.splits));
  }
  OPKILN_TRY(queue.launch({dim3(blocks, parts, problem.splits), kThreads, sizeof(Panels<Products>)},
                          sdpa_kernel<Products>, problem));
  if (problem.splits == 1) return Status::success();
  return queue.launch({dim3(ceil_div(rows, kWarps)), kThreads}, merge_kernel, problem);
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
  OPKILN_REQUIRE(std::max(args.keys(), args.y.numel() / args.value_size) <= INT32_MAX / 2,
                 "on CUDA, there must be fewer than 2^30 keys, and queries in all heads");
  const int64_t group = args.heads / args.key_heads;
  const Problem problem{{args, args.query.data, &Head::query},
                        {args, args.key.data, &Head::key, group},
                        {args, args.value.data, &Head::value, group},
                        {args, args.mask ? args.mask->data : nullptr, &Head::mask},
                        {args, args.y.data, &Head::y},
                        args.y.dtype,
                        args.mask ? args.mask->dtype : DType::kOther,
                        static_cast<int>(args.batches()),
                        static_cast<int>(args.heads),
                        static_cast<int>(group),
                        static_cast<int>(args.queries()),
                        static_cast<int>(args.keys()),
                        static_cast<int>(args.head_size),
                        static_cast<int>(args.value_size),
                        static_cast<float>(args.scale * M_LOG2E),
                        args.masked_result(),
                        args.causal,
                        is_aligned(args)};
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  return visit_native(args.y.dtype, [&](auto zero) {
    using T = decltype(zero);
    const int64_t size = std::max(args.head_size, args.value_size);
    if (size <= 32) return attend<WarpProducts<T, 32>>(queue, problem);
    if constexpr (!std::is_same_v<T, float>) {
      if (queue.features.hopper) {
        return size <= 64 ? attend<WarpgroupProducts<T, 64>>(queue, problem)
                          : attend<WarpgroupProducts<T, kLargestSize>>(queue, problem);
      }
    }
    return size <= 64 ? attend<WarpProducts<T, 64>>(queue, problem)
                      : attend<WarpProducts<T, kLargestSize>>(queue, problem);
  });
}

}  // namespace

OPKILN_KERNELS(_sdpa, SdpaArgs) { op.kernel(Device::kCuda, sdpa_cuda); }

}  // namespace opkiln::ops
