// Attention on the tensor cores, with a running softmax. A block takes 64 rows that share a key
// head, sixteen for each warp, and streams a range of the cache through shared memory. In decode
// there are only sixteen or fewer, so the warps share those and divide each tile. Queries and
// weights are rounded to float16, as the cache is; sums are float32.
#pragma once

#include <cstdint>

#include "backends/cuda/features.cuh"
#include "backends/cuda/mma.cuh"
#include "backends/cuda/vectors.cuh"
#include "ops/attention/attention.h"

namespace opkiln::ops::attend {

using namespace opkiln::cuda;

inline constexpr int kThreads = 128;
inline constexpr int kWarps = kThreads / kWarpSize;
inline constexpr int kWarpRows = 16;
inline constexpr int kBlockRows = kWarpRows * kWarps;

struct Problem {
  AttentionShape shape;
  const int64_t* position;
  Float16* queries;  // Rotated, at AttentionShape::query_at.
  Float16* keys;
  Float16* values;
  void* y;
  DType dtype;
  float scale;  // Of the scores, to powers of two.
  // When there are few rows, several blocks share their positions. Each leaves its mix of values,
  // [key head][row][split][size], and that mix's greatest score and sum of weights.
  int splits;
  float* mixes;
  float2* softmaxes;
  bool has_aligned_caches;

  __device__ int64_t split_at(int key_head, int64_t row, int split) const {
    return (key_head * shape.rows() + row) * splits + split;
  }

  // Eight values of a cache, or zeros.
  __device__ void start_copy(Float16* shared, const Float16* cache, bool inside) const {
    if (has_aligned_caches) return copy_async(shared, cache, inside);
#pragma unroll 1
    for (int i = 0; i < 8; ++i) shared[i] = inside ? cache[i] : Float16{};
  }
};

// The positions that a block of rows sees, cut into runs of whole tiles. The position is known only
// on the GPU, so the grid has room for a full cache, and the splits past `used` have nothing to do.
struct Span {
  int first;
  int last;
  int first_tile;
  int end_tile;
  int used;

  __device__ Span(const Problem& problem, int start, int64_t first_row, int tile_positions) {
    const AttentionShape& shape = problem.shape;
    const int64_t last_row = min(first_row + kBlockRows, shape.rows()) - 1;
    first = static_cast<int>(shape.first_visible(start + first_row / shape.group));
    last = start + static_cast<int>(last_row / shape.group);
    first_tile = first / tile_positions;
    end_tile = last / tile_positions + 1;
    used = min(end_tile - first_tile, problem.splits);
  }

  __device__ int start_of(int split) const {
    return first_tile + static_cast<unsigned>(end_tile - first_tile) * split / used;
  }
};

// Heads of up to Size features, padded with zeros. Both halves are [summed index][result index],
// and eight more columns keep their rows in different banks.
template <int Size>
struct Tile {
  static constexpr int kPositions = Size <= 128 ? 64 : 32;

  alignas(16) Float16 keys[Size][kPositions + 8];
  alignas(16) Float16 values[kPositions][Size + 8];

  // What lies outside the span may never have been written. A mask deals with such a key, but a
  // value must be zero, since a NaN would survive a weight of zero.
  __device__ void start_loading(const Problem& problem, int key_head, const Span& span, int tile) {
    const int size = problem.shape.size;
    const int first = tile * kPositions;
    const int64_t start = problem.shape.value_at(key_head, first);
#pragma unroll 2
    for (int done = 0; done < Size * kPositions / 8; done += kThreads) {
      const int index = done + threadIdx.x;
      const int feature = index / (kPositions / 8);
      const int place = index % (kPositions / 8) * 8;
      const bool inside = feature < size && first + place <= span.last;
      const int at = place / kKeyBlock * kKeyBlock * size + feature * kKeyBlock + place % kKeyBlock;
      problem.start_copy(&keys[feature][place], problem.keys + start + (inside ? at : 0), inside);
    }
#pragma unroll 2
    for (int done = 0; done < Size * kPositions / 8; done += kThreads) {
      const int index = done + threadIdx.x;
      const int place = index / (Size / 8);
      const int feature = index % (Size / 8) * 8;
      const bool inside =
          feature < size && first + place >= span.first && first + place <= span.last;
      problem.start_copy(&values[place][feature],
                         problem.values + start + (inside ? place * size + feature : 0), inside);
    }
    asm volatile("cp.async.commit_group;");
  }
};

// sums += a b, where b is sixteen rows of shared memory, from `column` on.
template <int Blocks, int Stride>
__device__ void multiply(float (&sums)[Blocks][4], const Fragment& a, const Float16 (*b)[Stride],
                         int column = 0) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int block = 0; block < Blocks; block += 2) {
    uint4 words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(shared_address(&b[lane % 16][column + 8 * (block + lane / 16)]))
                 : "memory");
    mma<__half>(sums[block], a, words.x, words.y);
    mma<__half>(sums[block + 1], a, words.z, words.w);
  }
}

// What one warp made of its part of the positions.
template <int Size>
struct Share {
  float2 softmaxes[kWarpRows];
  float2 mixes[kWarpRows][Size / 2 + 4];
};

// A warp for each row, in turn.
template <int Size, int Shares>
__device__ void store_shared(const Problem& problem, const Share<Size>* shares, int key_head,
                             int split) {
  const AttentionShape& shape = problem.shape;
  const int lane = threadIdx.x % kWarpSize;
  for (int row = threadIdx.x / kWarpSize; row < shape.rows(); row += kWarps) {
    float2 softmax = {-INFINITY, 0};
#pragma unroll
    for (int i = 0; i < Shares; ++i) softmax.x = fmaxf(softmax.x, shares[i].softmaxes[row].x);
    float weights[Shares];
#pragma unroll
    for (int i = 0; i < Shares; ++i) {
      weights[i] = exp2f(shares[i].softmaxes[row].x - softmax.x);
      softmax.y = fmaf(weights[i], shares[i].softmaxes[row].y, softmax.y);
    }
    const int64_t at = problem.split_at(key_head, row, split);
    if (problem.splits > 1 && lane == 0) problem.softmaxes[at] = softmax;
#pragma unroll
    for (int feature = lane; feature < Size; feature += kWarpSize) {
      if (feature >= shape.size) break;
      float mix = 0;
#pragma unroll
      for (int i = 0; i < Shares; ++i) {
        mix = fmaf(weights[i], reinterpret_cast<const float*>(shares[i].mixes[row])[feature], mix);
      }
      if (problem.splits > 1) {
        problem.mixes[at * shape.size + feature] = mix;
      } else {
        store_float(problem.y, problem.dtype, shape.output_at(key_head, row) + feature,
                    mix / softmax.y);
      }
    }
  }
}

// A warp's sixteen rows. Lane (g, t) has a part of rows g and g + 8, numbered by `e`.
template <int Size>
class Rows {
 public:
  __device__ Rows(const Problem& problem, int key_head, int64_t first_row, int start)
      : row_(first_row + threadIdx.x % kWarpSize / 4), column_(threadIdx.x % 4 * 2) {
    const AttentionShape& shape = problem.shape;
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const int64_t row = min(row_ + 8 * e, shape.rows() - 1);
      last_[e] = start + static_cast<int>(row / shape.group);
      first_[e] = static_cast<int>(shape.first_visible(last_[e]));
      const Float16* query =
          problem.queries + (key_head * shape.rows() + row) * shape.size + column_;
#pragma unroll
      for (int i = 0; i < Size / 8; ++i) {
        queries_[i / 2].words[i % 2 * 2 + e] =
            8 * i < shape.size ? *reinterpret_cast<const uint32_t*>(query + 8 * i) : 0;
      }
    }
  }

  // Takes Positions of the tile from `place` on, which is position `first_position`.
  template <int Positions>
  __device__ void add(const Tile<Size>& tile, int place, int first_position, float scale) {
    constexpr int kBlocks = Positions / 8;
    float scores[kBlocks][4] = {};
#pragma unroll
    for (int i = 0; i < Size / 16; ++i) multiply(scores, queries_[i], tile.keys + 16 * i, place);

    Fragment weights[kBlocks / 2];
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      float peak = peaks_[e];
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        float& score = scores[i / 2][2 * e + i % 2];
        const int position = first_position + i / 2 * 8 + column_ + i % 2;
        score = position >= first_[e] && position <= last_[e] ? score * scale : -INFINITY;
        peak = fmaxf(peak, score);
      }
      peak = warp_max<4>(peak);
      const float shrink = exp2f(peaks_[e] - peak);
      peaks_[e] = peak;
      totals_[e] *= shrink;
#pragma unroll
      for (int i = 0; i < Size / 4; ++i) mixes_[i / 2][2 * e + i % 2] *= shrink;
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const float2 pair = {exp2f(scores[i][2 * e] - peak), exp2f(scores[i][2 * e + 1] - peak)};
        totals_[e] += pair.x + pair.y;
        weights[i / 2].words[i % 2 * 2 + e] = round_pair<__half>(pair);
      }
    }
#pragma unroll
    for (int i = 0; i < kBlocks / 2; ++i)
      multiply(mixes_, weights[i], tile.values + place + 16 * i);
  }

  __device__ void store(const Problem& problem, int key_head, int split) const {
    const AttentionShape& shape = problem.shape;
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const float total = warp_sum<4>(totals_[e]);
      const int64_t row = row_ + 8 * e;
      if (row >= shape.rows()) continue;
      const auto write = [&](auto* target, float factor) {
#pragma unroll
        for (int i = 0; i < Size / 4; ++i) {
          using T = std::remove_pointer_t<decltype(target)>;
          if (i / 2 * 8 < shape.size)
            target[i / 2 * 8 + column_ + i % 2] = T(mixes_[i / 2][2 * e + i % 2] * factor);
        }
      };
      if (problem.splits > 1) {
        const int64_t at = problem.split_at(key_head, row, split);
        if (column_ == 0) problem.softmaxes[at] = {peaks_[e], total};
        write(problem.mixes + at * shape.size, 1);
        continue;
      }
      const int64_t at = shape.output_at(key_head, row);
      if (problem.dtype == DType::kFloat32) write(static_cast<float*>(problem.y) + at, 1 / total);
      if (problem.dtype == DType::kFloat16) write(static_cast<__half*>(problem.y) + at, 1 / total);
      if (problem.dtype == DType::kBFloat16)
        write(static_cast<__nv_bfloat16*>(problem.y) + at, 1 / total);
    }
  }

  // For warps that shared their rows: store_shared() adds up what they leave here.
  __device__ void leave(Share<Size>& share, int rows) const {
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const float total = warp_sum<4>(totals_[e]);
      const int row = static_cast<int>(row_) + 8 * e;
      if (row >= rows) continue;
      if (column_ == 0) share.softmaxes[row] = {peaks_[e], total};
#pragma unroll
      for (int i = 0; i < Size / 8; ++i) {
        share.mixes[row][4 * i + column_ / 2] = {mixes_[i][2 * e], mixes_[i][2 * e + 1]};
      }
    }
  }

 private:
  // Finite, so that a row that has seen no position yet gets weights of zero and not NaN.
  static constexpr float kLowest = -3e38F;

  int64_t row_;
  int column_;
  int first_[2];
  int last_[2];
  Fragment queries_[Size / 16];
  float mixes_[Size / 8][4] = {};
  float peaks_[2] = {kLowest, kLowest};
  float totals_[2] = {};
};

// The grid is [row block][key head][split].
template <int Size, bool SharesRows>
__global__ void __launch_bounds__(kThreads) attend_kernel(const Problem problem) {
  extern __shared__ uint4 shared[];
  auto* tiles = reinterpret_cast<Tile<Size>*>(shared);
  constexpr int kPositions = Tile<Size>::kPositions;
  const AttentionShape& shape = problem.shape;
  const int key_head = blockIdx.y;
  // The last rows see the most, so they start first.
  const int64_t first_row = int64_t{gridDim.x - 1 - blockIdx.x} * kBlockRows;

  // The kernel ahead is the rotation, which lets this one in only when all before it have ended.
  // So the position and the older tiles are at rest, and can be read while it writes the new keys.
  const int64_t start = __ldcg(problem.position);
  if (!shape.fits(start)) return await_earlier_kernels();
  const Span span(problem, static_cast<int>(start), first_row, kPositions);
  if (blockIdx.z >= span.used) return await_earlier_kernels();
  const int begin = span.start_of(blockIdx.z);
  const int end = span.start_of(blockIdx.z + 1);
  const auto start_loading = [&](int tile) {
    if (tile < end) tiles[(tile - begin) % 2].start_loading(problem, key_head, span, tile);
  };
  const int warp = threadIdx.x / kWarpSize;
  if constexpr (SharesRows) {
    constexpr int kShares = kPositions / 16;
    static_assert(kShares * sizeof(Share<Size>) <= 2 * sizeof(Tile<Size>));
    // There is little arithmetic to hide a copy behind, so two are always under way.
    const int first_written = min(static_cast<int>(start) / kPositions, begin + 2);
    int loaded = begin;
#pragma unroll 1
    for (; loaded < first_written; ++loaded) start_loading(loaded);
    await_earlier_kernels();
#pragma unroll 1
    for (; loaded < begin + 2; ++loaded) start_loading(loaded);
    Rows<Size> rows(problem, key_head, 0, static_cast<int>(start));
#pragma unroll 1
    for (int tile = begin; tile < end; ++tile) {
      if (tile + 1 < end) {
        asm volatile("cp.async.wait_group 1;" ::: "memory");
      } else {
        await_copies();
      }
      __syncthreads();
      if (warp < kShares) {
        rows.template add<16>(tiles[(tile - begin) % 2], 16 * warp, tile * kPositions + 16 * warp,
                              problem.scale);
      }
      __syncthreads();
      start_loading(tile + 2);
    }
    auto* shares = reinterpret_cast<Share<Size>*>(shared);
    if (warp < kShares) rows.leave(shares[warp], static_cast<int>(shape.rows()));
    __syncthreads();
    store_shared<Size, kShares>(problem, shares, key_head, blockIdx.z);
  } else {
    await_earlier_kernels();
    start_loading(begin);
    const int64_t warp_row = first_row + warp * kWarpRows;
    Rows<Size> rows(problem, key_head, warp_row, static_cast<int>(start));
#pragma unroll 1
    for (int tile = begin; tile < end; ++tile) {
      await_copies();
      __syncthreads();
      start_loading(tile + 1);
      if (warp_row >= shape.rows()) continue;
      rows.template add<kPositions>(tiles[(tile - begin) % 2], 0, tile * kPositions, problem.scale);
    }
    rows.store(problem, key_head, blockIdx.z);
  }
}

}  // namespace opkiln::ops::attend
