#pragma once

#include <cmath>

#include <cstdint>

#include "support/harness.h"

namespace opkiln::testing {

// The arguments of a packed weight in a random one of its stored forms, with random bits in its
// padding. No weight's magnitude exceeds 2. Half of those of 4 bits have levels.
Arguments random_weight(Random& random, int64_t rows, int64_t columns, int64_t bits);

// Sixteen levels up to 8, in a random order: few steps of a unit, many steps, or any floats.
Tensor random_levels(Random& random);

// Symmetric, with float32 scales that are all `scale`.
Arguments weight_of(const Tensor& codes, int64_t bits, int64_t group_size, double scale);

// What rounding both factors to bfloat16 does to a sum of `depth` of these weights times values up
// to 1.
inline double bfloat16_rounding_of(int64_t depth) {
  return 0x1p-7 * (1 + std::sqrt(static_cast<double>(depth)));
}

}  // namespace opkiln::testing
