// Attention for a tile of one head's queries, on SIMD-group matrices.
//
// A Head has `depth` and `width`, the features of a key and of a value, and `first` and `end`, the
// keys that any of the tile's rows sees. Its query(row, d), key(at, d) and value(at, d) are read
// only within those and `rows`. score(row, at, dot) is -INFINITY for a hidden key, sink() is one
// more score with no value, and write(row, d, sum, total) takes a result.
#pragma once

#include "kernels/metal/tensors.metal.h"

namespace opkiln {

// Rows are padded by four floats, so that a column's elements lie in different banks.
enum : int { kSide = tiles::kAttentionSide, kSidePitch = kSide + 4 };

struct AttentionPanels {
  float left[kSide * kSidePitch];
  float right[kSide * kSidePitch];
  float product[kSide * kSidePitch];
};

// Each SIMD group adds its eight rows of left * right, or of left * right^T, to `sums`.
inline void multiply_panels(threadgroup AttentionPanels& panels, bool transposes, int first_row,
                            thread simdgroup_float8x8* sums) {
  threadgroup_barrier(mem_flags::mem_threadgroup);
#pragma unroll
  for (int k = 0; k < kSide; k += 8) {
    simdgroup_float8x8 left;
    simdgroup_load(left, panels.left + first_row * kSidePitch + k, kSidePitch);
#pragma unroll
    for (int n = 0; n < kSide; n += 8) {
      simdgroup_float8x8 right;
      const int at = transposes ? n * kSidePitch + k : k * kSidePitch + n;
      simdgroup_load(right, panels.right + at, kSidePitch, ulong2(0, 0), transposes);
      simdgroup_multiply_accumulate(sums[n / 8], left, right, sums[n / 8]);
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

// Through memory, because Metal doesn't say which lane holds which element. It leaves zeros.
inline void store_product(threadgroup AttentionPanels& panels, int first_row,
                          thread simdgroup_float8x8* sums) {
#pragma unroll
  for (int n = 0; n < kSide; n += 8) {
    simdgroup_store(sums[n / 8], panels.product + first_row * kSidePitch + n, kSidePitch);
    sums[n / 8] = make_filled_simdgroup_matrix<float, 8, 8>(0.0F);
  }
  simdgroup_barrier(mem_flags::mem_threadgroup);
}

// Gives kAttentionFeatures of each result, from `first_feature`. Four threads share a row of each
// panel, and keep that row's softmax, which they rescale as they go.
template <class Head>
void attend_tile(threadgroup AttentionPanels& panels, Head head, int first_feature, int index) {
  const int row = index / 4;
  const int column = index % 4 * 8;
  const int own = row * kSidePitch + column;
  const int first_row = row / 8 * 8;
  simdgroup_float8x8 sums[kSide / 8];
#pragma unroll
  for (int n = 0; n < kSide / 8; ++n) sums[n] = make_filled_simdgroup_matrix<float, 8, 8>(0.0F);
  float mixed[tiles::kAttentionFeatures / kSide][8] = {};
  float peak = fmax(head.sink(), -FLT_MAX);
  float total = column == 0 ? precise::exp(head.sink() - peak) : 0.0F;

  for (int base = head.first; base < head.end; base += kSide) {
    const bool has_key = base + row < head.end;
    for (int d = column; d - column < head.depth; d += kSide) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const bool exists = d + i < head.depth;
        panels.left[own + i] = exists && row < head.rows ? head.query(row, d + i) : 0.0F;
        panels.right[own + i] = exists && has_key ? head.key(base + row, d + i) : 0.0F;
      }
      multiply_panels(panels, true, first_row, sums);
    }
    store_product(panels, first_row, sums);

    float scores[8];
    float new_peak = peak;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int at = base + column + i;
      const bool exists = at < head.end && row < head.rows;
      scores[i] = exists ? head.score(row, at, panels.product[own + i]) : -INFINITY;
      new_peak = fmax(new_peak, scores[i]);
    }
    new_peak = fmax(new_peak, simd_shuffle_xor(new_peak, 1));
    new_peak = fmax(new_peak, simd_shuffle_xor(new_peak, 2));
    const float decay = precise::exp(peak - new_peak);
    peak = new_peak;
    total *= decay;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float weight = precise::exp(scores[i] - peak);
      panels.left[own + i] = weight;
      total += weight;
    }

#pragma unroll
    for (int part = 0; part < tiles::kAttentionFeatures / kSide; ++part) {
      if (first_feature + part * kSide >= head.width) break;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int d = first_feature + part * kSide + column + i;
        panels.right[own + i] = d < head.width && has_key ? head.value(base + row, d) : 0.0F;
      }
      multiply_panels(panels, false, first_row, sums);
      store_product(panels, first_row, sums);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        mixed[part][i] = fma(mixed[part][i], decay, panels.product[own + i]);
    }
  }

  total += simd_shuffle_xor(total, 1);
  total += simd_shuffle_xor(total, 2);
#pragma unroll
  for (int at = 0; at < tiles::kAttentionFeatures / 4; ++at) {
    const int d = first_feature + at / 8 * kSide + column + at % 8;
    if (row < head.rows && d < head.width) head.write(row, d, mixed[at / 8][at % 8], total);
  }
}

}  // namespace opkiln
