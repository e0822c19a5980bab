// Attention for up to eight rows, where reading the cache is all the work. Each warp loads sixteen
// positions at a time straight into the tensor cores' fragments: copies to padded shared memory
// are slower than the memory that they read.
#pragma once

#include "ops/attention/problem.cuh"

namespace opkiln::ops::attend {

inline constexpr int kDecodeRows = 8;
inline constexpr int kDecodeWarps = 8;  // More would leave too few registers for each.

__host__ __device__ inline bool suits_decode(const Problem& problem) {
  return problem.shape.rows() <= kDecodeRows && problem.has_aligned_caches;
}

// Memory idles from the end of the last product to decode_kernel's first loads. So the kernel in
// between prefetches as much as fills that time. It may see a stale position, which only wastes
// that.
__device__ inline void prefetch_first_blocks(const Problem& problem, int thread, int threads) {
  constexpr int kBytes = 2 << 20;
  const AttentionShape& shape = problem.shape;
  const int64_t start = __ldcg(problem.position);
  if (!shape.fits(start)) return;
  const int first = static_cast<int>(shape.first_visible(start)) / kKeyBlock;
  const int block_bytes = kKeyBlock * shape.size * sizeof(Float16);
  const int streams = 2 * shape.key_heads;
  for (int index = thread; index * block_bytes < kBytes; index += threads) {
    const int position = (first + index / streams) * kKeyBlock;
    if (position + kKeyBlock > start) return;
    const Float16* cache = index % 2 == 0 ? problem.keys : problem.values;
    prefetch(cache + shape.value_at(index % streams / 2, position), block_bytes);
  }
}

__device__ inline uint32_t transposed(uint32_t pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Lane (g, t)'s part of a block of keys and of its values. It gets the scores of row g at positions
// 4t to 4t + 3, and so holds the values of those. Heads of up to Size features are padded with
// zeros.
template <int Size>
struct CacheBlock {
  uint2 keys[Size / 8];        // [i] is feature 8i + g.
  uint4 values[Size / 64][4];  // [i][offset] is the eight features from 64i + 8g on.

  __device__ void load_keys(const Problem& problem, int64_t at) {
    const auto* source =
        reinterpret_cast<const uint2*>(problem.keys + at) + threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < Size / 8; ++i) {
      keys[i] = 8 * i < problem.shape.size ? load_once(source + i * kWarpSize) : uint2{};
    }
  }

  // What lies outside the span may never have been written. A mask deals with such a key, but a
  // value must be zero, since a NaN would survive a weight of zero.
  __device__ void load_values(const Problem& problem, int64_t at, const Span& span, int first) {
    const int size = problem.shape.size;
    const int feature = threadIdx.x % kWarpSize / 4 * 8;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int offset = threadIdx.x % 4 * 4 + index;
      const auto* source =
          reinterpret_cast<const uint4*>(problem.values + at + offset * size + feature);
      const bool inside = first + offset >= span.first && first + offset <= span.last;
#pragma unroll
      for (int i = 0; i < Size / 64; ++i) {
        values[i][index] = inside && 64 * i + feature < size ? load_once(source + 8 * i) : uint4{};
      }
    }
  }
};

__device__ inline void prefetch_block(const Problem& problem, int64_t at) {
  constexpr int kLine = 128 / sizeof(Float16);
  for (int done = threadIdx.x % kWarpSize * kLine; done < kKeyBlock * problem.shape.size;
       done += kWarpSize * kLine) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(problem.keys + at + done));
    asm volatile("prefetch.global.L2 [%0];" ::"l"(problem.values + at + done));
  }
}

// What one warp made of its positions.
template <int Size>
struct Share {
  float2 softmaxes[kDecodeRows];
  float2 mixes[kDecodeRows][Size / 2 + 2];
};

// A warp's running softmax. Lane (g, t) has the softmax of row g, and mixes of rows 2t and 2t + 1.
template <int Size>
class DecodeRows {
 public:
  __device__ DecodeRows(const Problem& problem, int key_head, int start) {
    const AttentionShape& shape = problem.shape;
    const int rows = static_cast<int>(shape.rows());
    const int row = min(static_cast<int>(threadIdx.x % kWarpSize / 4), rows - 1);
    last_ = start + row / shape.group;
    first_ = static_cast<int>(shape.first_visible(last_));
    query_ = problem.queries + (key_head * rows + row) * shape.size + threadIdx.x % 4 * 2;
  }

  __device__ void load_queries(int size) {
#pragma unroll
    for (int i = 0; i < Size / 8; ++i) {
      queries_[i] = 8 * i < size ? *reinterpret_cast<const uint32_t*>(query_ + 8 * i) : 0;
    }
  }

  __device__ float4 scores(const CacheBlock<Size>& block) const {
    // The eight spare rows of a fragment hold the next sixteen features, which saves registers.
    float sums[2][2][4] = {};
#pragma unroll
    for (int i = 0; i < Size / 8; i += 4) {
      const Fragment queries = {queries_[i], queries_[i + 2], queries_[i + 1], queries_[i + 3]};
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const uint2* keys = block.keys + i + 2 * e;
        mma<__half>(sums[e][0], queries, transposed(keys[0].x), transposed(keys[1].x));
        mma<__half>(sums[e][1], queries, transposed(keys[0].y), transposed(keys[1].y));
      }
    }
    const auto score = [&](int i) { return sums[0][i / 2][i % 2] + sums[1][i / 2][2 + i % 2]; };
    return {score(0), score(1), score(2), score(3)};
  }

  __device__ void add(float4 raw, const CacheBlock<Size>& block, int first_position, float scale) {
    const int t = threadIdx.x % 4;
    float weights[4] = {raw.x, raw.y, raw.z, raw.w};
    float peak = peak_;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int position = first_position + 4 * t + i;
      weights[i] = position >= first_ && position <= last_ ? weights[i] * scale : -INFINITY;
      peak = fmaxf(peak, weights[i]);
    }
    peak = warp_max<4>(peak);
    const float shrink = exp2f(peak_ - peak);
    peak_ = peak;
    total_ *= shrink;
#pragma unroll
    for (float& weight : weights) {
      weight = exp2f(weight - peak);
      total_ += weight;
    }
    const float shrinks[2] = {__shfl_sync(kAllLanes, shrink, 8 * t),
                              __shfl_sync(kAllLanes, shrink, 8 * t + 4)};
    const uint32_t early = round_pair<__half>({weights[0], weights[1]});
    const uint32_t late = round_pair<__half>({weights[2], weights[3]});
#pragma unroll
    for (int i = 0; i < Size / 16; ++i) {
      Fragment values;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const uint4* pair = block.values[i / 4] + word / 2 * 2;
        values.words[word] = __byte_perm(word_of(pair[0], i % 4), word_of(pair[1], i % 4),
                                         word % 2 == 0 ? 0x5410 : 0x7632);
        mixes_[i][word] *= shrinks[word % 2];
      }
      mma<__half>(mixes_[i], values, early, late);
    }
  }

  __device__ void leave(Share<Size>& share) const {
    const int g = threadIdx.x % kWarpSize / 4;
    const int t = threadIdx.x % 4;
    const float total = warp_sum<4>(total_);
    if (t == 0) share.softmaxes[g] = {peak_, total};
#pragma unroll
    for (int i = 0; i < Size / 16; ++i) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        share.mixes[2 * t + c][i / 4 * 32 + 4 * g + i % 4] = {mixes_[i][c], mixes_[i][2 + c]};
      }
    }
  }

 private:
  const Float16* query_;
  int first_;
  int last_;
  uint32_t queries_[Size / 8];
  float mixes_[Size / 16][4] = {};
  float peak_ = kLowest;
  float total_ = 0;
};

// Adds up the warps' shares, with a thread for each feature of each row.
template <int Size>
__device__ void store_shares(const Problem& problem, const Share<Size>* shares, int key_head,
                             int split) {
  const AttentionShape& shape = problem.shape;
  const int rows = static_cast<int>(shape.rows());
#pragma unroll 1
  for (int index = threadIdx.x; index < rows * Size; index += kDecodeWarps * kWarpSize) {
    const int row = index / Size;
    const int feature = index % Size;
    const int lane = threadIdx.x % kWarpSize;
    const float2 own = shares[lane % kDecodeWarps].softmaxes[row];
    const float peak = warp_max<kDecodeWarps>(own.x);
    const float weight = exp2f(own.x - peak);
    const float total = warp_sum<kDecodeWarps>(weight * own.y);
    float mix = 0;
#pragma unroll
    for (int i = 0; i < kDecodeWarps; ++i) {
      mix = fmaf(__shfl_sync(kAllLanes, weight, i),
                 reinterpret_cast<const float*>(shares[i].mixes[row])[feature], mix);
    }
    if (feature >= shape.size) continue;
    if (problem.splits == 1) {
      store_float(problem.y, problem.dtype, shape.output_at(key_head, row) + feature,
                  mix / (total * problem.value_scale));
      continue;
    }
    const int64_t at = problem.split_at(key_head, row, split);
    if (feature == 0) problem.softmaxes[at] = {peak, total};
    problem.mixes[at * shape.size + feature] = mix;
  }
}

// The grid is [key head][split], and all of a head's warps take its blocks of keys in turn.
template <int Size>
__global__ void __launch_bounds__(kDecodeWarps* kWarpSize) decode_kernel(const Problem problem) {
  extern __shared__ uint4 shared[];
  const AttentionShape& shape = problem.shape;
  const int key_head = blockIdx.x;
  const int split = blockIdx.y;
  const int warp = threadIdx.x / kWarpSize;

  // The kernel ahead is the rotation, which lets this one in only when all before it have ended.
  // So the position and the older blocks are final, and can be read while it writes the new keys.
  const int64_t start = __ldcg(problem.position);
  if (!shape.fits(start)) return await_earlier_kernels();
  const Span span(problem, static_cast<int>(start), 0, kKeyBlock);
  if (split >= span.used) return await_earlier_kernels();
  const int end = span.last + 1;
  const int step = kDecodeWarps * span.used * kKeyBlock;
  int first = (span.first_tile + warp * span.used + split) * kKeyBlock;
  int64_t at = shape.value_at(key_head, first);

  CacheBlock<Size> block;
  const auto load_block = [&] {
    block.load_keys(problem, at);
    block.load_values(problem, at, span, first);
  };
  const bool is_at_rest = first + kKeyBlock <= start;
  if (is_at_rest) load_block();
  DecodeRows<Size> rows(problem, key_head, static_cast<int>(start));
  await_earlier_kernels();
  rows.load_queries(shape.size);
  if (!is_at_rest && first < end) load_block();

    // Each half of the next block is loaded as soon as its registers are free.
#pragma unroll 1
  for (; first < end; first += step) {
    const bool has_next = first + step < end;
    at += step * shape.size;
    if (first + 2 * step < end) prefetch_block(problem, at + step * shape.size);
    const float4 scores = rows.scores(block);
    if (has_next) block.load_keys(problem, at);
    rows.add(scores, block, first, problem.scale);
    if (has_next) block.load_values(problem, at, span, first + step);
  }
  auto* shares = reinterpret_cast<Share<Size>*>(shared);
  rows.leave(shares[warp]);
  __syncthreads();
  store_shares<Size>(problem, shares, key_head, split);
}

}  // namespace opkiln::ops::attend
