// Rounds values to a table of levels, which may be in any order.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>

#include "opkiln/packed_weight.h"

namespace opkiln::ops {

// Four lanes, which every x86-64 and Armv8 processor has.
using Floats = float __attribute__((vector_size(16)));

class NearestLevel {
 public:
  // The search squares levels, so they keep well inside float32's range.
  static Status check(const float* levels) {
    const auto is_small = [](float level) { return std::abs(level) <= 0x1p30F; };
    const auto [low, high] = std::minmax_element(levels, levels + quant::kLevels);
    OPKILN_REQUIRE(
        std::all_of(levels, levels + quant::kLevels, is_small) && *high - *low >= 0x1p-30F,
        "levels must be within 2^30 of zero, and span at least 2^-30");
    return Status::success();
  }

  explicit NearestLevel(const float* levels) {
    std::iota(codes_.begin(), codes_.end(), 0);
    std::stable_sort(codes_.begin(), codes_.end(),
                     [&](int a, int b) { return levels[a] < levels[b]; });
    for (int rank = 0; rank < quant::kLevels; ++rank) sorted_[rank] = levels[codes_[rank]];
    cells_per_step_ = (kCells - 1) / (highest() - lowest());
    for (int cell = 0, rank = 0; cell < kCells; ++cell) {
      const float centre = lowest() + static_cast<float>(cell) / cells_per_step_;
      while (rank + 1 < quant::kLevels && centre > boundary(rank)) ++rank;
      cells_[cell] = sorted_[rank];
    }
  }

  float lowest() const { return sorted_.front(); }
  float highest() const { return sorted_.back(); }
  bool is_symmetric() const {
    return std::equal(sorted_.begin(), sorted_.end(), sorted_.rbegin(),
                      [](float a, float b) { return a == -b; });
  }

  // The code of the nearest level.
  Floats code(Floats steps) const {
    Floats found = static_cast<float>(codes_[0]) - Floats{};
    for (int rank = 0; rank + 1 < quant::kLevels; ++rank) {
      found = steps > boundary(rank) ? static_cast<float>(codes_[rank + 1]) - Floats{} : found;
    }
    return found;
  }

  // The nearest level, or next to a boundary perhaps the other one. It is much quicker.
  Floats near_level(Floats steps) const {
    using Integers = int32_t __attribute__((vector_size(sizeof(Floats))));
    constexpr float kLast = kCells - 1;
    Floats place = (steps - lowest()) * cells_per_step_ + 0.5F;
    place = place > 0 ? place : Floats{};
    const auto cell = __builtin_convertvector(place < kLast ? place : kLast - Floats{}, Integers);
    return Floats{cells_[cell[0]], cells_[cell[1]], cells_[cell[2]], cells_[cell[3]]};
  }

 private:
  static constexpr int kCells = 2048;

  float boundary(int rank) const { return (sorted_[rank] + sorted_[rank + 1]) / 2; }

  std::array<int, quant::kLevels> codes_{};
  std::array<float, quant::kLevels> sorted_{};
  std::array<float, kCells> cells_{};
  float cells_per_step_;
};

}  // namespace opkiln::ops
