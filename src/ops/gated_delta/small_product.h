// Products of float matrices that fit the nearest caches, with no packing.
#pragma once

#include "opkiln/simd.h"

namespace opkiln::ops::OPKILN_SIMD {

// c = keep * c + a b, where a is `rows` x `depth`, and b and c have `columns` columns. With a
// `keep` of 0, c is not read. All are contiguous, and `rows` and `columns` are multiples of 16.
struct SmallProduct {
  static constexpr int kTileRows = simd::kRegisters / 4;

  int rows;
  int depth;
  int columns;
  float keep;

  void operator()(const float* a, const float* b, float* c) const {
    int column = 0;
    for (; column + 2 * simd::kLanes <= columns; column += 2 * simd::kLanes) {
      strip<2>(a, b + column, c + column);
    }
    if (column < columns) strip<1>(a, b + column, c + column);
  }

  template <int Vectors>
  void strip(const float* a, const float* b, float* c) const {
    for (int64_t row = 0; row < rows; row += kTileRows) {
      tile<Vectors>(*this, a + row * depth, b, c + row * columns);
    }
  }

  // The sizes are a copy, since a store to c might otherwise change them.
  template <int Vectors>
  static OPKILN_ALWAYS_INLINE void tile(SmallProduct sizes, const float* a, const float* b,
                                        float* c) {
    using simd::kLanes;
    const int64_t depth = sizes.depth;
    const int64_t columns = sizes.columns;
    simd::F32 sums[kTileRows * Vectors] = {};
    if (sizes.keep != 0) {
      OPKILN_UNROLL
      for (int64_t at = 0; at < int64_t{kTileRows} * Vectors; ++at) {
        sums[at] = simd::load(c + at / Vectors * columns + at % Vectors * kLanes) * sizes.keep;
      }
    }
    for (int64_t step = 0; step < depth; ++step, ++a, b += columns) {
      OPKILN_UNROLL
      for (int64_t at = 0; at < int64_t{kTileRows} * Vectors; ++at) {
        sums[at] = simd::fma(simd::splat(a[at / Vectors * depth]),
                             simd::load(b + at % Vectors * kLanes), sums[at]);
      }
    }
    OPKILN_UNROLL
    for (int64_t at = 0; at < int64_t{kTileRows} * Vectors; ++at) {
      simd::store(c + at / Vectors * columns + at % Vectors * kLanes, sums[at]);
    }
  }
};

}  // namespace opkiln::ops::OPKILN_SIMD
