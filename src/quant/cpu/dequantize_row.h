#pragma once

#include <cstdint>

#include "opkiln/packed_weight.h"

namespace opkiln::quant::OPKILN_SIMD {

// Writes the 32 values that `row` has in each of `tiles` tiles, from `first_tile` on.
void dequantize_row(const PackedWeight& weight, int64_t row, int64_t first_tile, int64_t tiles,
                    float* values);

}  // namespace opkiln::quant::OPKILN_SIMD
