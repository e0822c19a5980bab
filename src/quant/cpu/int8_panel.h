// The int8 product for many tokens, which unpacks each chunk once into a panel.
#pragma once

#include <cstdint>

#include "quant/cpu/dot/dot.h"

namespace opkiln::quant::OPKILN_SIMD {

inline constexpr int kPanelRows = kPanelVectors * kLanes;

// Adds to sums[slot][row] the products of kPanelRows rows with `slots` slots, whose quads are
// joined.
using StripKernel = void(const TileMatrix& weights, int64_t first_row, const StepGrid<Int8Step>& x,
                         int64_t first_slot, int64_t slots, float* sums);

StripKernel* int8_strip_kernel(const TileMatrix& weights);

}  // namespace opkiln::quant::OPKILN_SIMD
