// Winograd's F(4, 3) along one axis (Lavin and Gray, 2016): four results of a filter of three from
// six products. The points are 0, ±kNear, ±kFar and infinity, which round less than ±1 and ±2.
#pragma once

#include "opkiln/simd.h"

namespace opkiln::ops::OPKILN_SIMD::winograd {

using simd::F32;

inline constexpr float kNear = 0.625F;
inline constexpr float kFar = 1.5F;
inline constexpr float kNear2 = kNear * kNear;
inline constexpr float kFar2 = kFar * kFar;

// sum + value * factor
OPKILN_ALWAYS_INLINE F32 add(F32 sum, F32 value, float factor) {
  return simd::fma(value, simd::splat(factor), sum);
}

struct Inputs {
  static constexpr int kFrom = 6;
  static constexpr int kTo = 6;

  static OPKILN_ALWAYS_INLINE void apply(const F32* d, F32* to) {
    const F32 near_even = add(d[4], d[2], -kFar2);
    const F32 near_odd = add(d[3], d[1], -kFar2);
    const F32 far_even = add(d[4], d[2], -kNear2);
    const F32 far_odd = add(d[3], d[1], -kNear2);
    to[0] = add(add(d[4], d[2], -kNear2 - kFar2), d[0], kNear2 * kFar2);
    to[1] = add(near_even, near_odd, kNear);
    to[2] = add(near_even, near_odd, -kNear);
    to[3] = add(far_even, far_odd, kFar);
    to[4] = add(far_even, far_odd, -kFar);
    to[5] = add(add(d[5], d[3], -kNear2 - kFar2), d[1], kNear2 * kFar2);
  }
};

struct Filter {
  static constexpr int kFrom = 3;
  static constexpr int kTo = 6;

  static OPKILN_ALWAYS_INLINE void apply(const F32* g, F32* to) {
    constexpr float kNearScale = 1 / (2 * kNear2 * (kNear2 - kFar2));
    constexpr float kFarScale = 1 / (2 * kFar2 * (kFar2 - kNear2));
    const F32 near_even = add(g[0], g[2], kNear2) * kNearScale;
    const F32 far_even = add(g[0], g[2], kFar2) * kFarScale;
    to[0] = g[0] * (1 / (kNear2 * kFar2));
    to[1] = add(near_even, g[1], kNear * kNearScale);
    to[2] = add(near_even, g[1], -kNear * kNearScale);
    to[3] = add(far_even, g[1], kFar * kFarScale);
    to[4] = add(far_even, g[1], -kFar * kFarScale);
    to[5] = g[2];
  }
};

struct Results {
  static constexpr int kFrom = 6;
  static constexpr int kTo = 4;

  static OPKILN_ALWAYS_INLINE void apply(const F32* m, F32* to) {
    const F32 near_even = m[1] + m[2];
    const F32 near_odd = m[1] - m[2];
    const F32 far_even = m[3] + m[4];
    const F32 far_odd = m[3] - m[4];
    to[0] = m[0] + near_even + far_even;
    to[1] = add(near_odd * kNear, far_odd, kFar);
    to[2] = add(near_even * kNear2, far_even, kFar2);
    to[3] = add(add(m[5], near_odd, kNear2 * kNear), far_odd, kFar2 * kFar);
  }
};

// Applies one of those down the columns of a square and then along its rows. It calls
// load(row, column) and store(row, column, vector).
template <class Transform, class Load, class Store>
OPKILN_ALWAYS_INLINE void transform(const Load& load, const Store& store) {
  F32 columns[Transform::kFrom][Transform::kTo];
  F32 from[Transform::kFrom];
  OPKILN_UNROLL
  for (int column = 0; column < Transform::kFrom; ++column) {
    OPKILN_UNROLL
    for (int row = 0; row < Transform::kFrom; ++row) from[row] = load(row, column);
    Transform::apply(from, columns[column]);
  }
  OPKILN_UNROLL
  for (int row = 0; row < Transform::kTo; ++row) {
    OPKILN_UNROLL
    for (int column = 0; column < Transform::kFrom; ++column) from[column] = columns[column][row];
    F32 to[Transform::kTo];
    Transform::apply(from, to);
    OPKILN_UNROLL
    for (int column = 0; column < Transform::kTo; ++column) store(row, column, to[column]);
  }
}

}  // namespace opkiln::ops::OPKILN_SIMD::winograd
