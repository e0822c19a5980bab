// The int8 product for many tokens, which unpacks each chunk once into a panel.
#pragma once

#include <cstdint>

#include "opkiln/isa.h"
#include "quant/cpu/int8_steps.h"

namespace opkiln::quant::OPKILN_SIMD {

inline constexpr int kPanelRows = kLanes == 16 ? 48 : 16;

struct StripKernel {
  // Adds to sums[slot][row] the products of kPanelRows rows with `slots` slots, whose quads are
  // joined.
  void (*multiply)(const TileMatrix& weights, int64_t first_row, const StepGrid<Int8Step>& x,
                   int64_t first_slot, int64_t slots, float* sums);
  int tokens;  // It is fastest for multiples of this.
};

StripKernel int8_strip_kernel(const TileMatrix& weights, Isa isa);

}  // namespace opkiln::quant::OPKILN_SIMD
