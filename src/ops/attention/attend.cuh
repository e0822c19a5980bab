// Attention on the tensor cores, with a running softmax. A block takes 64 rows that share a key
// head, sixteen for each warp, and streams a range of the cache through shared memory.
#pragma once

#include "ops/attention/problem.cuh"

namespace opkiln::ops::attend {

// Eight values of a cache, or zeros.
__device__ inline void start_copy(const Problem& problem, Float16* shared, const Float16* cache,
                                  bool inside) {
  if (problem.has_aligned_caches) return copy_async(shared, cache, inside);
#pragma unroll 1
  for (int i = 0; i < 8; ++i) shared[i] = inside ? cache[i] : Float16{};
}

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
      const int offset = index % (kPositions / 8) * 8;
      const bool inside = feature < size && first + offset <= span.last;
      const int at =
          offset / kKeyBlock * kKeyBlock * size + feature * kKeyBlock + offset % kKeyBlock;
      start_copy(problem, &keys[feature][offset], problem.keys + start + (inside ? at : 0), inside);
    }
#pragma unroll 2
    for (int done = 0; done < Size * kPositions / 8; done += kThreads) {
      const int index = done + threadIdx.x;
      const int offset = index / (Size / 8);
      const int feature = index % (Size / 8) * 8;
      const bool inside =
          feature < size && first + offset >= span.first && first + offset <= span.last;
      start_copy(problem, &values[offset][feature],
                 problem.values + start + (inside ? offset * size + feature : 0), inside);
    }
    asm volatile("cp.async.commit_group;");
  }
};

// sums += a b, where b is sixteen rows of shared memory.
template <int Blocks, int Stride>
__device__ void multiply(float (&sums)[Blocks][4], const Fragment& a, const Float16 (*b)[Stride]) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int block = 0; block < Blocks; block += 2) {
    uint4 words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(shared_address(&b[lane % 16][8 * (block + lane / 16)]))
                 : "memory");
    mma<__half>(sums[block], a, words.x, words.y);
    mma<__half>(sums[block + 1], a, words.z, words.w);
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

  __device__ void add(const Tile<Size>& tile, int first_position, float scale) {
    constexpr int kBlocks = Tile<Size>::kPositions / 8;
    float scores[kBlocks][4] = {};
#pragma unroll
    for (int i = 0; i < Size / 16; ++i) multiply(scores, queries_[i], tile.keys + 16 * i);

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
    for (int i = 0; i < kBlocks / 2; ++i) multiply(mixes_, weights[i], tile.values + 16 * i);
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
      const float factor = 1 / (total * problem.value_scale);
      if (problem.dtype == DType::kFloat32) write(static_cast<float*>(problem.y) + at, factor);
      if (problem.dtype == DType::kFloat16) write(static_cast<__half*>(problem.y) + at, factor);
      if (problem.dtype == DType::kBFloat16)
        write(static_cast<__nv_bfloat16*>(problem.y) + at, factor);
    }
  }

 private:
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
template <int Size>
__global__ void __launch_bounds__(kThreads) attend_kernel(const Problem problem) {
  extern __shared__ uint4 shared[];
  auto* tiles = reinterpret_cast<Tile<Size>*>(shared);
  constexpr int kPositions = Tile<Size>::kPositions;
  const AttentionShape& shape = problem.shape;
  const int key_head = blockIdx.y;
  // The last rows see the most, so they start first.
  const int64_t first_row = int64_t{gridDim.x - 1 - blockIdx.x} * kBlockRows;

  await_earlier_kernels();
  const int64_t start = *problem.position;
  if (!shape.fits(start)) return;
  const Span span(problem, static_cast<int>(start), first_row, kPositions);
  if (blockIdx.z >= span.used) return;
  const int begin = span.start_of(blockIdx.z);
  const int end = span.start_of(blockIdx.z + 1);
  const auto start_loading = [&](int tile) {
    if (tile < end) tiles[(tile - begin) % 2].start_loading(problem, key_head, span, tile);
  };
  start_loading(begin);
  const int64_t warp_row = first_row + threadIdx.x / kWarpSize * kWarpRows;
  Rows<Size> rows(problem, key_head, warp_row, static_cast<int>(start));
#pragma unroll 1
  for (int tile = begin; tile < end; ++tile) {
    await_copies();
    __syncthreads();
    start_loading(tile + 1);
    if (warp_row >= shape.rows()) continue;
    rows.add(tiles[(tile - begin) % 2], tile * kPositions, problem.scale);
  }
  rows.store(problem, key_head, blockIdx.z);
}

}  // namespace opkiln::ops::attend
