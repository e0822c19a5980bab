#include "quant/byte_levels.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace opkiln::quant {
namespace {

constexpr float kMostSteps = 127;

// Returns whether no level moved.
bool round_levels(const float* levels, float unit, int8_t* steps) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves no bits for a fraction.
  int moved = 0;
  for (int code = 0; code < kLevels; ++code) {
    const float exact = levels[code] / unit;
    const float whole = (exact + kRounder) - kRounder;
    steps[code] = static_cast<int8_t>(whole);
    moved += std::abs(whole - exact) > 0x1p-22F * std::abs(exact);
  }
  return moved == 0;
}

}  // namespace

ByteLevels::ByteLevels(const float* levels) : steps{}, unit(1), is_exact(true) {
  float least = FLT_MAX;
  float greatest = 0;
  for (int code = 0; code < kLevels; ++code) {
    const float magnitude = std::abs(levels[code]);
    greatest = std::max(greatest, magnitude);
    if (magnitude > 0) least = std::min(least, magnitude);
  }
  if (greatest == 0) return;
  for (const float candidate : {least, 1.0F, std::max(greatest / kMostSteps, FLT_MIN)}) {
    if (greatest / candidate >= kMostSteps + 0.5F) continue;
    unit = candidate;
    is_exact = round_levels(levels, unit, steps);
    if (is_exact) return;
  }
}

}  // namespace opkiln::quant
