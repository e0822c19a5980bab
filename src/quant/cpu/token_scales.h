// Scales for the kernels of one token. They are read where they lie, in step with the codes.
#pragma once

#include <cstdint>
#include <type_traits>

#include "quant/cpu/streaming.h"

namespace opkiln::quant::OPKILN_SIMD {

inline constexpr int kScalesAhead = 256;

// The values of one group, for vector `v` of a tile's rows.
template <class T>
OPKILN_ALWAYS_INLINE F32 load_group(const T* values, int v) {
  if (v == 0) prefetch(values, kScalesAhead, 1);
  if constexpr (std::is_integral_v<T>) {
    return simd::to_float(simd::widen(values + v * kLanes));
  } else {
    return simd::load(values + v * kLanes);
  }
}

// A form of weight has a Cursor for each stream, which moves along its row of tiles, and adds the
// dot products of a tile's kSteps steps to that stream's totals.

// Scales with any float16 offsets and any zero points, in groups of 2^n tiles.
template <class Scale>
class PlainScales {
 public:
  static constexpr int kSteps = 1;
  using Cursor = int64_t;

  PlainScales(const PackedMatrix& weights, const Streams& streams)
      : scales_(static_cast<const Scale*>(weights.stored.scales)),
        offsets_(static_cast<const Float16*>(weights.stored.offsets)),
        zeros_(weights.stored.zeros),
        zero_point_(static_cast<float>(weights.zero_point)),
        has_offsets_(weights.has_offsets),
        group_shift_(weights.group_shift),
        first_(streams.first * weights.stored.groups * kTileRows),
        spacing_(streams.spacing * weights.stored.groups * kTileRows) {}

  Cursor first_cursor(int64_t tile) const { return first_ + (tile >> group_shift_) * kTileRows; }
  OPKILN_ALWAYS_INLINE void next_stream(Cursor& at) const {
    at += spacing_;
    hide_value(at);
  }

  template <class Step>
  OPKILN_ALWAYS_INLINE void add(Cursor at, const F32 (&dots)[kSteps][kTileVectors], const Step* x,
                                F32* totals) const {
    F32 scales[kTileVectors];
    OPKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      scales[v] = load_group(scales_ + at, v);
      totals[v] = simd::fma(dots[0][v], scales[v] * x->scale, totals[v]);
    }
    if (__builtin_expect(!has_offsets_, 1)) return;
    OPKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      if (offsets_ == nullptr) break;
      totals[v] = simd::fma(load_group(offsets_ + at, v), simd::splat(x->sum), totals[v]);
    }
    if (zeros_ == nullptr) return;
    OPKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const F32 offset = scales[v] * (zero_point_ - load_group(zeros_ + at, v));
      totals[v] = simd::fma(offset, simd::splat(x->sum), totals[v]);
    }
  }

 private:
  const Scale* scales_;
  const Float16* offsets_;
  const uint8_t* zeros_;
  float zero_point_;
  bool has_offsets_;
  int group_shift_;
  int64_t first_;
  int64_t spacing_;
};

// NVFP4: float16 scales in groups of 16, under any float32 factors.
class HalfTileScales {
 public:
  static constexpr int kSteps = 2;
  struct Cursor {
    const Float16* scales;
    int64_t factor;
  };

  HalfTileScales(const PackedMatrix& weights, const Streams& streams)
      : factors_(static_cast<const float*>(weights.stored.super_scales)) {
    const int64_t groups = int64_t{weights.stored.groups} * kTileRows;
    const int64_t factors = int64_t{weights.stored.super_groups} * kTileRows;
    first_ = {static_cast<const Float16*>(weights.stored.scales) + streams.first * groups,
              streams.first * factors};
    group_spacing_ = streams.spacing * groups;
    factor_spacing_ = streams.spacing * factors;
  }

  Cursor first_cursor(int64_t tile) const {
    constexpr int64_t kTiles = kSuperGroupSize / kTileColumns;
    return {first_.scales + tile * kSteps * kTileRows, first_.factor + tile / kTiles * kTileRows};
  }
  OPKILN_ALWAYS_INLINE void next_stream(Cursor& at) const {
    at = {at.scales + group_spacing_, at.factor + factor_spacing_};
    OPKILN_HIDE_VALUES(at.scales, at.factor);
  }

  template <class Step>
  OPKILN_ALWAYS_INLINE void add(Cursor at, const F32 (&dots)[kSteps][kTileVectors], const Step* x,
                                F32* totals) const {
    OPKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      F32 factor = simd::splat(x->scale);
      if (factors_ != nullptr) factor *= load_group(factors_ + at.factor, v);
      const F32 second = simd::load(at.scales + kTileRows + v * kLanes);
      totals[v] = simd::fma(dots[0][v], load_group(at.scales, v) * factor, totals[v]);
      totals[v] = simd::fma(dots[1][v], second * factor, totals[v]);
    }
  }

 private:
  const float* factors_;
  Cursor first_;
  int64_t group_spacing_;
  int64_t factor_spacing_;
};

// GGUF's K types: int8 scales and any offsets for each step, under float16 factors.
template <int Steps>
class SuperScales {
 public:
  static constexpr int kSteps = Steps;
  struct Cursor {
    int64_t group;
    const Float16* factors;
  };

  SuperScales(const PackedMatrix& weights, const Streams& streams)
      : scales_(static_cast<const int8_t*>(weights.stored.scales)),
        offsets_(static_cast<const int8_t*>(weights.stored.offsets)),
        factor_count_(weights.stored.super_factors() * kTileRows) {
    const int64_t groups = int64_t{weights.stored.groups} * kTileRows;
    const int64_t factors = weights.stored.super_groups * factor_count_;
    first_ = {streams.first * groups,
              static_cast<const Float16*>(weights.stored.super_scales) + streams.first * factors};
    group_spacing_ = streams.spacing * groups;
    factor_spacing_ = streams.spacing * factors;
  }

  Cursor first_cursor(int64_t tile) const {
    constexpr uint64_t kTiles = kSuperGroupSize / kTileColumns;
    return {first_.group + tile * kSteps * kTileRows,
            first_.factors + tile / kTiles * factor_count_};
  }
  OPKILN_ALWAYS_INLINE void next_stream(Cursor& at) const {
    at = {at.group + group_spacing_, at.factors + factor_spacing_};
    OPKILN_HIDE_VALUES(at.group, at.factors);
  }

  template <class Step>
  OPKILN_ALWAYS_INLINE void add(Cursor at, const F32 (&dots)[kSteps][kTileVectors], const Step* x,
                                F32* totals) const {
    const auto sum_over_steps = [&](const int8_t* values, int v, const auto& term) {
      F32 sum = load_group(values + at.group, v) * term(0);
      if constexpr (kSteps == 2) {
        const I32 second = simd::widen(values + at.group + kTileRows + v * kLanes);
        sum = simd::fma(simd::to_float(second), term(1), sum);
      }
      return sum;
    };
    OPKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const F32 sum = sum_over_steps(scales_, v, [&](int step) { return dots[step][v]; });
      totals[v] = simd::fma(sum, load_group(at.factors, v) * x->scale, totals[v]);
    }
    if (offsets_ == nullptr) return;
    OPKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const F32 sum =
          sum_over_steps(offsets_, v, [&](int step) { return simd::splat(x[step].sum); });
      totals[v] = simd::fma(sum, simd::load(at.factors + kTileRows + v * kLanes), totals[v]);
    }
  }

 private:
  const int8_t* scales_;
  const int8_t* offsets_;
  int64_t factor_count_;
  Cursor first_;
  int64_t group_spacing_;
  int64_t factor_spacing_;
};

}  // namespace opkiln::quant::OPKILN_SIMD
