// A warp's sixteen queries, with a running softmax. Lane (g, t) has a part of rows g and g + 8.
#pragma once

#include <cfloat>

#include "kernels/cuda/tf32.cuh"
#include "kernels/cuda/vectors.cuh"
#include "ops/sdpa/sdpa.h"

namespace opkiln::ops::flash {

using namespace opkiln::cuda;

inline constexpr int kWarpRows = 16;
inline constexpr float kLog2E = M_LOG2E;

__device__ inline float power_of_two(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// Rows of Size features in shared memory.
template <class T, int Size>
using PanelRow = T[Size + 16 / sizeof(T)];

// Those of a tile of keys, as powers of two.
template <int Keys>
struct Scores {
  static constexpr int kBlocks = Keys / 8;

  float values[kBlocks][4] = {};

  // Calls body(score, e, key) for rows g + 8e.
  template <class Body>
  __device__ void for_each(const Body& body) {
#pragma unroll
    for (int at = 0; at < 4 * kBlocks; ++at) {
      body(values[at / 4][at % 4], at / 2 % 2, at / 4 * 8 + at % 2);
    }
  }

  template <class T, int Size>
  __device__ void add_dots(const PanelRow<T, Size>* queries, const PanelRow<T, Size>* keys) {
#pragma unroll
    for (int column = 0; column < Size; column += 32 / sizeof(T)) {
      add_dot_products<kBlocks>(values, load_fragment(queries, column), keys, column);
    }
  }

  // `rows` are the places of this lane's first key in the mask, and `keys` are left from there.
  __device__ void scale_and_mask(float scale, const TensorView& mask, const int64_t (&rows)[2],
                                 int keys) {
    Scores biases;
    const auto load = [&](auto zero) {
      using Cell = decltype(zero);
      biases.for_each([&](float& bias, int e, int key) {
        const Cell cell = key < keys ? mask.as<Cell>()[rows[e] + key] : zero;
        if constexpr (std::is_integral_v<Cell>) {
          bias = cell != 0 ? 0 : -INFINITY;
        } else {
          bias = cell;
        }
      });
    };
    if (mask.dtype == DType::kBool) load(uint8_t{});
    if (mask.dtype == DType::kFloat32) load(float{});
    if (mask.dtype == DType::kFloat16) load(Float16{});
    if (mask.dtype == DType::kBFloat16) load(BFloat16{});
#pragma unroll
    for (int at = 0; at < 4 * kBlocks; ++at) {
      // A mask of the lowest float must stay finite: a row of those weighs all keys alike.
      constexpr float kLeast = -FLT_MAX / 1.5F;
      const float bias = biases.values[at / 4][at % 4];
      float& score = values[at / 4][at % 4];
      score = bias == -INFINITY ? bias : fmaf(bias < kLeast ? kLeast : bias, kLog2E, score * scale);
    }
  }
};

template <class T, int Size>
struct QueryRows {
  static constexpr int kBlocks = Size / 8;

  float mixes[kBlocks][4] = {};
  // Finite, so that a row that has seen no key gets weights of zero and not NaN.
  float peaks[2] = {-FLT_MAX, -FLT_MAX};
  float totals[2] = {};  // This lane's part.

  template <int Keys>
  __device__ void add(Scores<Keys>& scores, const PanelRow<T, Size>* values) {
    float shrinks[2] = {peaks[0], peaks[1]};
    scores.for_each([&](float score, int e, int) { peaks[e] = fmaxf(peaks[e], score); });
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      peaks[e] = warp_max<4>(peaks[e]);
      shrinks[e] = power_of_two(shrinks[e] - peaks[e]);
      totals[e] *= shrinks[e];
    }
    scores.for_each([&](float& score, int e, int) {
      score = power_of_two(score - peaks[e]);
      totals[e] += score;
    });
    if constexpr (std::is_same_v<T, float>) {
      // The tensor cores round each sum towards zero, which would add up over a long row.
      float added[kBlocks][4] = {};
#pragma unroll
      for (int block = 0; block < Keys / 8; ++block) {
        add_product<kBlocks>(added, scores.values[block], values + 8 * block);
      }
#pragma unroll
      for (int at = 0; at < 4 * kBlocks; ++at) {
        float& mix = mixes[at / 4][at % 4];
        mix = fmaf(mix, shrinks[at / 2 % 2], added[at / 4][at % 4]);
      }
    } else {
#pragma unroll
      for (int at = 0; at < 4 * kBlocks; ++at) mixes[at / 4][at % 4] *= shrinks[at / 2 % 2];
#pragma unroll
      for (int block = 0; block < Keys / 8; block += 2) {
        add_product<kBlocks>(mixes, round_fragment<T>(scores.values + block), values + 8 * block);
      }
    }
  }

  // The first `count` features of row g + 8e, times `factor`.
  template <class Cell>
  __device__ void store(int e, float factor, Cell* row, int count, bool in_pairs) const {
    const int first = threadIdx.x % 4 * 2;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const int column = 8 * block + first;
      const Vector<Cell, 2> pair = {
          {Cell(mixes[block][2 * e] * factor), Cell(mixes[block][2 * e + 1] * factor)}};
      if (in_pairs) {
        if (column < count) reinterpret_cast<Vector<Cell, 2>&>(row[column]) = pair;
      } else {
        if (column < count) row[column] = pair[0];
        if (column + 1 < count) row[column + 1] = pair[1];
      }
    }
  }
};

}  // namespace opkiln::ops::flash
