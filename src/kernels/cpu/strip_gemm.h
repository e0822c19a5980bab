// The float product with one strip of outputs, for kernels that make both operands themselves.
#pragma once

#include <cstdint>

#include "opkiln/simd.h"

namespace opkiln::cpu::OPKILN_SIMD::strip {

inline constexpr int kWidth = simd::kLanes == 16 ? 32 : 16;
inline constexpr int kVectors = kWidth / simd::kLanes;
inline constexpr int kRows = simd::kLanes == 16 ? 12 : 6;  // Whose sums fit in the registers.
inline constexpr int kDepth = 4096 / kWidth;               // A panel of half the L1 cache.

// sums[rows][kWidth] += a[rows][depth] * panel[depth][kWidth], for `rows` rounded up to kRows.
void multiply(const float* a, int64_t a_stride, int64_t rows, const float* panel, int64_t depth,
              float* sums);

}  // namespace opkiln::cpu::OPKILN_SIMD::strip
