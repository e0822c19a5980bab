// Attention on the tensor cores, with a running softmax. A block takes 64 rows of one run that
// share a key head, sixteen for each warp, and streams a range of the cache through shared memory.
#include <algorithm>

#include "ops/attention/head.cuh"
#include "ops/attention/tile.cuh"

namespace opkiln::ops::attend {
namespace {

constexpr int kWarps = kTileThreads / kWarpSize;
constexpr int kWarpRows = 16;
constexpr int kBlockRows = kWarpRows * kWarps;

// A warp takes some heads of one token. It also leaves what stands for rows that no block attends
// to.
template <int Size, int Adjacent>
__global__ void __launch_bounds__(kTileThreads)
    rotate_kernel(const Problem problem, Float16* queries) {
  const AttentionShape& shape = problem.shape;
  const int token = blockIdx.x;
  const int stride = gridDim.y * kWarps;
  int column = blockIdx.y * kWarps + threadIdx.x / kWarpSize;
  await_earlier_kernels();
  const FoundRun run = problem.find_token(token, false);
  const int position = run.position + run.offset;
  const int page = run.tokens > 0 ? problem.page_of(run.slot, position) : 0;
#pragma unroll 1
  for (; column < shape.heads; column += stride) {
    Head<Size, Adjacent> head(problem, token, Role::kQuery, column);
    head.load(problem);
    head.rotate(problem);
    const int64_t row = problem.row_at(token, column);
    Float16* query = queries + row * shape.size;
    head.each(problem, [&](int d, float x) { query[d] = Float16(x); });
    if (const Splits& splits = problem.splits; splits.count > 1) {
      if (lane() < splits.count) splits.softmaxes[row * splits.count + lane()] = {kLowest, 0};
    } else if (run.tokens == 0) {
#pragma unroll 1
      for (int d = 2 * lane(); d < shape.size; d += 2 * kWarpSize) {
        problem.store_pair(row * shape.size + d, {});
      }
    }
  }
  if (run.tokens == 0 || problem.only_reads) return;
#pragma unroll 1
  for (column -= shape.heads; column < 2 * shape.key_heads; column += stride) {
    Head<Size, Adjacent> head(problem, token, column % 2 == 0 ? Role::kKey : Role::kValue,
                              column / 2);
    head.load(problem);
    head.rotate(problem);
    const int place = problem.place_in(page, position);
    if (problem.has_int8_cache) {
      head.template append<int8_t>(problem, column / 2, place);
    } else {
      head.template append<Float16>(problem, column / 2, place);
    }
  }
}

// A warp's sixteen rows. Lane (g, t) has a part of rows g and g + 8, numbered by `e`.
template <int Size>
class Rows {
 public:
  __device__ Rows(const Problem& problem, const Float16* queries, const FoundRun& run, int key_head,
                  int first_row) {
    const AttentionShape& shape = problem.shape;
    const int rows = run.tokens * shape.group;
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const int wanted = first_row + lane() / 4 + 8 * e;
      const int row = min(wanted, rows - 1);
      last_[e] = run.position + row / shape.group;
      scales_[e] = problem.scale_at(last_[e]);
      const int64_t at = problem.row_at(run.first_token + row / shape.group,
                                        key_head * shape.group + row % shape.group);
      rows_[e] = wanted < rows ? static_cast<int>(at) : kNowhere;
      const Float16* query = queries + at * shape.size + column();
#pragma unroll
      for (int i = 0; i < Size / 8; ++i) {
        queries_[i / 2].words[i % 2 * 2 + e] =
            8 * i < shape.size ? *reinterpret_cast<const uint32_t*>(query + 8 * i) : 0;
      }
    }
  }

  // Unless `is_edge`, every row sees all of the tile.
  __device__ void add(const Problem& problem, const Tile<Size>& tile, int first_position,
                      bool is_edge) {
    constexpr int kBlocks = Tile<Size>::kPositions / 8;
    float scores[kBlocks][4] = {};
#pragma unroll
    for (int i = 0; i < Size / 16; ++i) {
      add_product<kBlocks>(scores, queries_[i], tile.keys + 16 * i);
    }
    const auto change = [&](const auto& body) {
#pragma unroll
      for (int i = 0; i < 4 * kBlocks; ++i) {
        scores[i / 4][i % 4] = body(scores[i / 4][i % 4], i % 4 / 2, i / 4 * 8 + i % 2);
      }
    };
    change([&](float score, int e, int /*offset*/) { return score * scales_[e]; });
    if (problem.soft_cap != 0) {
      change([&](float score, int /*e*/, int /*offset*/) { return problem.capped(score); });
    }
    if (is_edge) {
      change([&](float score, int e, int offset) {
        const unsigned distance = last_[e] - (first_position + column()) - offset;
        return distance < static_cast<unsigned>(problem.shape.window) ? score : -INFINITY;
      });
    }

    Fragment weights[kBlocks / 2];
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      float peak = peaks_[e];
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) peak = fmaxf(peak, scores[i / 2][2 * e + i % 2]);
      peak = warp_max<4>(peak);
      const float shrink = power_of_two(peaks_[e] - peak);
      peaks_[e] = peak;
      totals_[e] *= shrink;
#pragma unroll
      for (int i = 0; i < kSlice / 4; ++i) mixes_[i / 2][2 * e + i % 2] *= shrink;
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const float2 pair = {power_of_two(scores[i][2 * e] - peak),
                             power_of_two(scores[i][2 * e + 1] - peak)};
        totals_[e] += pair.x + pair.y;
        weights[i / 2].words[i % 2 * 2 + e] = round_pair<__half>(pair);
      }
    }
#pragma unroll
    for (int i = 0; i < kBlocks / 2; ++i) {
      add_product<kSlice / 8>(mixes_, weights[i], tile.values + 16 * i);
    }
  }

  __device__ void store(const Problem& problem, int split, int first_feature) const {
    const Splits& splits = problem.splits;
    const int size = problem.shape.size;
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      float total = warp_sum<4>(totals_[e]);
      if (rows_[e] == kNowhere) continue;
      const float sink = split == 0 ? problem.sink_of(rows_[e] % problem.shape.heads) : -INFINITY;
      const float peak = fmaxf(peaks_[e], sink);
      const float shrink = power_of_two(peaks_[e] - peak);
      total = total * shrink + power_of_two(sink - peak);
      const int64_t row = int64_t{rows_[e]} * splits.count + split;
      const auto write = [&](auto* result, float factor) {
        using T = std::remove_pointer_t<decltype(result)>;
        T* target = result + row * size + first_feature + column();
#pragma unroll
        for (int i = 0; i < kSlice / 4; ++i) {
          if (first_feature + i / 2 * 8 >= size) break;
          target[i / 2 * 8 + i % 2] = T(mixes_[i / 2][2 * e + i % 2] * factor);
        }
      };
      const bool is_split = splits.count > 1;
      if (is_split && first_feature + column() == 0) splits.softmaxes[row] = {peak, total};
      const float factor = is_split ? shrink : shrink * problem.normalizer(total);
      if (is_split || problem.qkv.dtype == DType::kFloat32) {
        write(is_split ? splits.mixes : static_cast<float*>(problem.y), factor);
      } else if (problem.qkv.dtype == DType::kFloat16) {
        write(static_cast<__half*>(problem.y), factor);
      } else {
        write(static_cast<__nv_bfloat16*>(problem.y), factor);
      }
    }
  }

 private:
  static constexpr int kSlice = Tile<Size>::kSlice;

  __device__ static int column() { return threadIdx.x % 4 * 2; }

  int rows_[2];  // Of the result.
  int last_[2];
  float scales_[2];
  Fragment queries_[Size / 16];
  float mixes_[kSlice / 8][4] = {};
  float peaks_[2] = {kLowest, kLowest};
  float totals_[2] = {};
};

// The grid is [row block][slice and key head][split]. It has room for any runs and a full cache, so
// some blocks find nothing to do.
template <int Size>
__global__ void __launch_bounds__(kTileThreads, Size <= 128 ? 3 : 1)
    attend_kernel(const Problem problem, const Float16* queries) {
  extern __shared__ uint4 shared[];
  auto* tiles = reinterpret_cast<Tile<Size>*>(shared);
  constexpr int kPositions = Tile<Size>::kPositions;
  const AttentionShape& shape = problem.shape;
  const int key_head = blockIdx.y % shape.key_heads;
  const int first_feature =
      Tile<Size>::kSlice == Size ? 0 : blockIdx.y / shape.key_heads * Tile<Size>::kSlice;
  const int split = blockIdx.z;

  await_earlier_kernels();
  // The last rows see the most, so they start first.
  const FoundRun run = problem.find_run(gridDim.x - 1 - blockIdx.x, [&](int tokens) {
    if (tokens == 1 && problem.parts_lone_tokens) return 0;
    return (tokens * shape.group + kBlockRows - 1) / kBlockRows;
  });
  if (run.tokens == 0) return;
  const int first_row = run.offset * kBlockRows;
  const int end_row = min(first_row + kBlockRows, run.tokens * shape.group);
  const int earliest = run.position + first_row / shape.group;
  const int last = run.position + (end_row - 1) / shape.group;
  const int first = problem.first_visible(earliest);

  const int count = last / kPositions + 1 - first / kPositions;
  const int used = min(count, problem.splits.count);
  if (split >= used) return;
  const int begin = first / kPositions + count * split / used;
  const int end = first / kPositions + count * (split + 1) / used;
  int page = problem.page_of(run.slot, begin * kPositions);
  const auto start_loading = [&](int tile) {
    const int start = tile * kPositions;
    const int place = problem.place_in(page, start);
    if (tile + 1 < end) page = problem.page_of(run.slot, start + kPositions);
    tiles[tile % 2].start_loading(problem, {shape.value_at(key_head, place), first - start,
                                            place == kNowhere ? -1 : last - start, first_feature});
  };
  const int warp_row = first_row + threadIdx.x / kWarpSize * kWarpRows;
  Rows<Size> rows(problem, queries, run, key_head, warp_row);
#pragma unroll 1
  for (int tile = begin - 1; tile < end; ++tile) {
    await_copies();
    __syncthreads();
    if (tile + 1 < end) start_loading(tile + 1);
    if (tile < begin || warp_row >= end_row) continue;
    const int start = tile * kPositions;
    rows.add(problem, tiles[tile % 2], start,
             start < problem.first_visible(last) || start + kPositions - 1 > earliest);
  }
  rows.store(problem, split, first_feature);
}

template <int Size>
Status prefill_heads(const Queue& queue, Problem problem) {
  const AttentionShape& shape = problem.shape;
  const auto tokens = static_cast<int>(shape.tokens);
  const int runs = std::clamp(problem.runs.size(), 1, tokens);
  const int64_t row_blocks = ceil_div(shape.rows(), kBlockRows);
  const int64_t most_row_blocks = row_blocks + runs - 1;
  const int64_t slices = shape.key_heads * ceil_div(shape.size, Tile<Size>::kSlice);
  // Full blocks of rows make large partial results, so they split only until all have work.
  const bool is_light = shape.rows() <= kWarpRows * runs && Size <= 256;
  const int blocks_wanted = queue.features.gpu.multiprocessors * (is_light ? 2 : 1);
  const int64_t busy = (problem.parts_lone_tokens ? row_blocks : most_row_blocks) * slices;
  const int64_t most_tiles =
      ceil_div(std::min<int64_t>(problem.context, shape.window + tokens), Tile<Size>::kPositions);
  OPKILN_TRY(
      reserve_splits(queue.context, problem, tokens, std::min(blocks_wanted / busy, most_tiles)));
  Float16* queries = nullptr;
  OPKILN_TRY(queue.context.scratch(queries, shape.tokens * shape.heads * shape.size));

  constexpr int kAdjacent = kMostAdjacent<Size>;
  auto* rotate =
      problem.pairs % kAdjacent == 0 ? rotate_kernel<Size, kAdjacent> : rotate_kernel<Size, 1>;
  const int64_t blocks_a_token = std::min(ceil_div(shape.heads + 2 * shape.key_heads, kWarps),
                                          ceil_div(8 * queue.features.gpu.multiprocessors, tokens));
  OPKILN_TRY(queue.launch({dim3(tokens, blocks_a_token), kTileThreads}, rotate, problem, queries));
  const dim3 blocks(most_row_blocks, slices, problem.splits.count);
  OPKILN_TRY(queue.launch({blocks, kTileThreads, 2 * sizeof(Tile<Size>)}, attend_kernel<Size>,
                          problem, queries));
  return merge(queue, problem, tokens, false);
}

}  // namespace

Status prefill(const Queue& queue, const Problem& problem) {
  return visit_size(problem, [&](auto size) { return prefill_heads<size>(queue, problem); });
}

}  // namespace opkiln::ops::attend
