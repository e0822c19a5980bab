// Attention on the tensor cores, with a running softmax. A block takes 64 rows of one run that
// share a key head, sixteen for each warp, and streams a range of the cache through shared memory.
#include <algorithm>

#include "ops/attention/head.cuh"
#include "ops/attention/tile.cuh"

namespace opkiln::ops::attend {
namespace {

constexpr int kThreads = kTileWarps * kWarpSize;
constexpr int kWarpRows = 16;
constexpr int kBlockRows = kWarpRows * kTileWarps;

// A warp takes some heads of one token. It also leaves what stands for rows that no block attends
// to.
template <int Size, int Adjacent>
__global__ void __launch_bounds__(kThreads) rotate_kernel(const Problem problem, Float16* queries) {
  const AttentionShape& shape = problem.shape;
  const int token = blockIdx.x;
  const int stride = gridDim.y * kTileWarps;
  const int first_column = blockIdx.y * kTileWarps + threadIdx.x / kWarpSize;
  await_earlier_kernels();
  const DeviceRuns::Words words = problem.runs.load(0);
  int column = first_column;
#pragma unroll 1
  for (; column < shape.heads; column += stride) {
    Head<Size, Adjacent> head(problem, token, Role::kQuery, column);
    head.load(problem);
    head.rotate(problem);
    const int64_t row = problem.row_at(token, column);
    Float16* query = queries + row * shape.size;
    head.each(problem, [&](int d, float x) { query[d] = Float16(x); });
    if (const Splits& splits = problem.splits; splits.count > 1 && lane() < splits.count) {
      splits.softmaxes[row * splits.count + lane()] = {kLowest, 0};
    }
  }

  const FoundRun run = problem.find_token(token, false, words);
  if (run.tokens == 0) {
#pragma unroll 1
    for (column = first_column; column < shape.heads; column += stride) {
      problem.store<Size / 64>(
          true, problem.row_at(token, column), [](int i) { return 64 * i + 2 * lane(); },
          [](int /*i*/) { return float2{}; });
    }
    return;
  }
  if (problem.only_reads) return;
  const int position = run.position + run.offset;
  const int page = problem.page_of(run.slot, position);
#pragma unroll 1
  for (column -= shape.heads; column < 2 * shape.key_heads; column += stride) {
    Head<Size, Adjacent> head(problem, token, column % 2 == 0 ? Role::kKey : Role::kValue,
                              column / 2);
    head.load(problem);
    head.rotate(problem);
    const auto append = [&](auto cell) {
      head.template round<decltype(cell)>(problem);
      head.template append<decltype(cell)>(problem, column / 2, problem.place_in(page, position));
    };
    problem.has_int8_cache ? append(int8_t{}) : append(Float16{});
  }
}

// A warp's sixteen rows. Lane (g, t) has a part of rows g and g + 8, numbered by `e`.
template <class Tile>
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
      for (int i = 0; i < kSize / 8; ++i) {
        queries_[i / 2].words[i % 2 * 2 + e] =
            8 * i < shape.size ? *reinterpret_cast<const uint32_t*>(query + 8 * i) : 0;
      }
    }
  }

  // Unless `is_edge`, every row sees all of the tile.
  __device__ void add(const Problem& problem, const Tile& tile, int first_position, int slice,
                      bool is_edge) {
    constexpr int kBlocks = Tile::kPositions / 8;
    float scores[kBlocks][4] = {};
    tile.add_scores(scores, queries_);
    // Calls body(score, e, its stage, its position there).
    const auto change = [&](const auto& body) {
#pragma unroll
      for (int i = 0; i < 4 * kBlocks; ++i) {
        float& score = scores[i / 4][i % 4];
        score = body(score, i % 4 / 2, i / 8, Block::position_of(i / 4 % 2, column() + i % 2));
      }
    };
    change([&](float score, int e, int stage, int position) {
      return tile.stages[stage].scaled_score(problem, position, score * scales_[e]);
    });
    if (problem.soft_cap != 0) {
      change([&](float score, auto... /*where*/) { return problem.capped(score); });
    }
    if (is_edge) {
      change([&](float score, int e, int stage, int position) {
        const unsigned distance = last_[e] - first_position - stage * kKeyBlock - position;
        return distance < static_cast<unsigned>(problem.shape.window) ? score : -INFINITY;
      });
    }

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
    }
    change([&](float score, int e, int stage, int position) {
      const float weight = power_of_two(score - peaks_[e]);
      totals_[e] += weight;
      return tile.stages[stage].scaled_weight(problem, position, weight);
    });
    Fragment weights[Tile::kStages];
#pragma unroll
    for (int i = 0; i < Tile::kStages; ++i) weights[i] = round_fragment<__half>(scores + 2 * i);
    tile.add_values(problem, mixes_, weights, slice);
  }

  __device__ void store(const Problem& problem, int split, int slice) const {
    const int first_feature = slice * kSlice;
    const Splits& splits = problem.splits;
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      float total = warp_sum<4>(totals_[e]);
      if (rows_[e] == kNowhere) continue;
      const float sink = split == 0 ? problem.sink_of(rows_[e] % problem.shape.heads) : -INFINITY;
      const float peak = fmaxf(peaks_[e], sink);
      const float shrink = power_of_two(peaks_[e] - peak);
      total = total * shrink + power_of_two(sink - peak);
      const int64_t row = int64_t{rows_[e]} * splits.count + split;
      const bool is_final = splits.count == 1;
      if (!is_final && first_feature + column() == 0) splits.softmaxes[row] = {peak, total};
      const float factor = shrink / Block::kValueGain * (is_final ? problem.normalizer(total) : 1);
      // Neighbouring features are a block's two columns, or in int8 the same column of two blocks.
      const auto place = [](int i, int neighbour) {
        return Block::kIsScaled ? int2{i / 2 * 2 + neighbour, i % 2} : int2{i, neighbour};
      };
      const auto mix = [&](int2 at) { return mixes_[at.x][2 * e + at.y] * factor; };
      problem.store<kSlice / 8>(
          is_final, row,
          [&](int i) {
            const int2 at = place(i, 0);
            return first_feature + Block::feature_of(at.x / 2, at.x % 2, column() + at.y);
          },
          [&](int i) {
            return float2{mix(place(i, 0)), mix(place(i, 1))};
          });
    }
  }

 private:
  using Block = typename Tile::Block;
  static constexpr int kSize = Tile::kSize;
  static constexpr int kSlice = Tile::kSlice;

  __device__ static int column() { return threadIdx.x % 4 * 2; }

  int rows_[2];  // Of the result.
  int last_[2];
  float scales_[2];
  Fragment queries_[kSize / 16];
  float mixes_[kSlice / 8][4] = {};
  float peaks_[2] = {kLowest, kLowest};
  float totals_[2] = {};
};

template <class Tile>
__device__ void attend_rows(const Problem& problem, const Float16* queries) {
  extern __shared__ __align__(1024) uint4 shared[];
  auto* tiles = reinterpret_cast<Tile*>(shared);
  constexpr int kPositions = Tile::kPositions;
  const AttentionShape& shape = problem.shape;
  const int key_head = blockIdx.y % shape.key_heads;
  const int slice = Tile::kSlice == Tile::kSize ? 0 : blockIdx.y / shape.key_heads;
  const int split = blockIdx.z;

  await_earlier_kernels();
  // The last rows see the most, so they start first.
  const auto row_blocks_of = [&](int tokens) {
    if (tokens == 1 && problem.parts_lone_tokens) return 0;
    return (tokens * shape.group + kBlockRows - 1) / kBlockRows;
  };
  const FoundRun run =
      problem.checked(problem.runs.find(gridDim.x - 1 - blockIdx.x, row_blocks_of));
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
  const int warp_row = first_row + threadIdx.x / kWarpSize * kWarpRows;
  Rows<Tile> rows(problem, queries, run, key_head, warp_row);
#pragma unroll 1
  for (int tile = begin - 1; tile < end; ++tile) {
    Tile::await_loading();
    const int start = tile * kPositions;
    if (tile + 1 < end) {
      tiles[(tile + 1) & 1].start_loading(problem, key_head, page, start + kPositions, first,
                                          last + 1);
    }
    if (tile + 2 < end) page = problem.page_of(run.slot, start + 2 * kPositions);
    if (tile < begin || (!Tile::kIsHopper && warp_row >= end_row)) continue;
    rows.add(problem, tiles[tile & 1], start, slice,
             start < problem.first_visible(last) || start + kPositions - 1 > earliest);
  }
  rows.store(problem, split, slice);
}

// The grid is [row block][slice and key head][split]. It has room for any runs and a full cache, so
// some blocks find nothing to do.
template <class Tile>
__global__ void __launch_bounds__(kThreads, Tile::kSize <= 128 ? 3 : 1)
    attend_kernel(const Problem problem, const Float16* queries) {
#if !defined(__CUDA_ARCH_FEAT_SM90_ALL)
  if constexpr (!Tile::kIsHopper)
#endif
    attend_rows<Tile>(problem, queries);
}

template <class Tile>
Status prefill_heads(const Queue& queue, Problem problem) {
  constexpr int kSize = Tile::kSize;
  const AttentionShape& shape = problem.shape;
  const auto tokens = static_cast<int>(shape.tokens);
  const int runs = std::clamp(problem.runs.size(), 1, tokens);
  const int64_t row_blocks = ceil_div(shape.rows(), kBlockRows);
  const int64_t most_row_blocks = row_blocks + runs - 1;
  const int64_t slices = shape.key_heads * ceil_div(shape.size, Tile::kSlice);
  const int blocks_wanted = queue.features.gpu.multiprocessors * (kSize <= 256 ? 2 : 1);
  const int64_t busy = (problem.parts_lone_tokens ? row_blocks : most_row_blocks) * slices;
  const int64_t most_tiles =
      ceil_div(std::min<int64_t>(problem.context, shape.window + tokens), Tile::kPositions);
  OPKILN_TRY(
      reserve_splits(queue.context, problem, tokens, std::min(blocks_wanted / busy, most_tiles)));
  Float16* queries = nullptr;
  OPKILN_TRY(queue.context.scratch(queries, shape.tokens * shape.heads * shape.size));

  constexpr int kAdjacent = kMostAdjacent<kSize>;
  auto* rotate = problem.pairs % kAdjacent == 0 ? rotate_kernel<kSize, kAdjacent>
                                                : rotate_kernel<kMaxHeadSize, 1>;
  const int64_t blocks_a_token = std::min(ceil_div(shape.heads + 2 * shape.key_heads, kTileWarps),
                                          ceil_div(8 * queue.features.gpu.multiprocessors, tokens));
  OPKILN_TRY(queue.launch({dim3(tokens, blocks_a_token), kThreads}, rotate, problem, queries));
  const dim3 blocks(most_row_blocks, slices, problem.splits.count);
  OPKILN_TRY(
      queue.launch({blocks, kThreads, 2 * sizeof(Tile)}, attend_kernel<Tile>, problem, queries));
  return merge(queue, problem, tokens, false);
}

}  // namespace

Status prefill(const Queue& queue, const Problem& problem) {
  return visit_cache(problem, [&](auto size, auto cell) {
    using Cell = decltype(cell);
    if constexpr (!kHasScales<Cell>) {
      if (queue.features.hopper) return prefill_heads<Tile<size, Cell, true>>(queue, problem);
    }
    return prefill_heads<Tile<size, Cell, false>>(queue, problem);
  });
}

}  // namespace opkiln::ops::attend
