// What the attention kernels share. Queries and weights are rounded to float16, as the cache is;
// sums are float32.
#pragma once

#include <cstdint>

#include "kernels/cuda/features.cuh"
#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/vectors.cuh"
#include "ops/attention/attention.h"

namespace opkiln::ops::attend {

using namespace opkiln::cuda;

inline constexpr int kThreads = 128;
inline constexpr int kWarps = kThreads / kWarpSize;
inline constexpr int kWarpRows = 16;
inline constexpr int kBlockRows = kWarpRows * kWarps;
// Finite, so that a row that has seen no position yet gets weights of zero and not NaN.
inline constexpr float kLowest = -3e38F;

struct Problem {
  AttentionShape shape;
  const int64_t* position;
  Float16* queries;  // Rotated, at AttentionShape::query_at.
  Float16* keys;
  Float16* values;
  void* y;
  DType dtype;
  float scale;  // Of the scores, to powers of two.
  float value_scale;
  // When there are few rows, several blocks share their positions. Each leaves its mix of values,
  // [key head][row][split][size], and that mix's greatest score and sum of weights.
  int splits;
  float* mixes;
  float2* softmaxes;
  bool has_aligned_caches;

  __device__ int64_t split_at(int key_head, int64_t row, int split) const {
    return (key_head * shape.rows() + row) * splits + split;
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

}  // namespace opkiln::ops::attend
