// A warp's sixteen queries, with a running softmax. Lane (g, t) has a part of rows g and g + 8.
#pragma once

#include <cfloat>

#include "kernels/cuda/floats.cuh"
#include "ops/sdpa/panels.cuh"

namespace opkiln::ops::flash {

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

  // `rows` are the places of this lane's first key in the mask, and `keys` are left from there.
  __device__ void add_mask(const void* mask, DType dtype, const int64_t (&rows)[2], int keys) {
    Scores cells;  // As bits, since converting each where it is loaded would wait for it.
    const auto load = [&](auto zero) {
      using Cell = decltype(zero);
      const Cell* starts[] = {static_cast<const Cell*>(mask) + rows[0],
                              static_cast<const Cell*>(mask) + rows[1]};
      cells.for_each([&](float& cell, int e, int key) {
        if (key < keys) cell = __uint_as_float(starts[e][key]);
      });
    };
    const auto add = [&](const auto& bias_of) {
#pragma unroll
      for (int at = 0; at < 4 * kBlocks; ++at) {
        // A mask of the lowest float must stay finite: a row of those weighs all keys alike.
        constexpr float kLeast = -FLT_MAX / 1.5F;
        const float bias = bias_of(__float_as_uint(cells.values[at / 4][at % 4]));
        float& score = values[at / 4][at % 4];
        score = bias == -INFINITY ? bias : fmaf(bias < kLeast ? kLeast : bias, kLog2E, score);
      }
    };
    if (dtype == DType::kBool) {
      load(uint8_t{});
#pragma unroll
      for (int at = 0; at < 4 * kBlocks; ++at) {
        if (__float_as_uint(cells.values[at / 4][at % 4]) == 0) values[at / 4][at % 4] = -INFINITY;
      }
      return;
    }
    dtype == DType::kFloat32 ? load(uint32_t{}) : load(uint16_t{});
    if (dtype == DType::kFloat16)
      return add([](uint32_t bits) { return widen_pair<__half>(bits).x; });
    const int shift = dtype == DType::kFloat32 ? 0 : 16;
    add([=](uint32_t bits) { return __uint_as_float(bits << shift); });
  }
};

template <int Size>
struct QueryRows {
  static constexpr int kBlocks = Size / 8;

  float mixes[kBlocks][4] = {};
  // Finite, so that a row that has seen no key gets weights of zero and not NaN.
  float peaks[2] = {-FLT_MAX, -FLT_MAX};
  float totals[2] = {};  // This lane's part.

  // Turns the scores into weights, and scales what came before to match them.
  template <int Keys>
  __device__ void weigh(Scores<Keys>& scores) {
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
#pragma unroll
    for (int at = 0; at < 4 * kBlocks; ++at) mixes[at / 4][at % 4] *= shrinks[at / 2 % 2];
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
