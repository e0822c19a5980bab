// A Xeon reads up to a quarter faster from several pages at once than from one after another.
#pragma once

#include <cstdint>

#include "opkiln/simd.h"

namespace opkiln::cpu::OPKILN_SIMD {

inline constexpr bool kPagesTakeTurns = simd::kLanes == 16;
inline constexpr int64_t kPageBytes = 4096;

// For requests that would go through memory in order, Lines at a time from `at`, and are made far
// enough ahead for their order not to matter. Gives the address to ask for in place of line
// `index`: the same lines in the end, but each of a turn's from another page.
template <int Lines>
constexpr uintptr_t line_in_turn(uintptr_t at, int index) {
  if (!kPagesTakeTurns) return at + int64_t{64} * index;
  return at - at % (Lines * kPageBytes) / Lines * (Lines - 1) + index * kPageBytes;
}

}  // namespace opkiln::cpu::OPKILN_SIMD
