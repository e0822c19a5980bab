// What processors differ in, when they read runs of memory.
#pragma once

#include <cstdint>

#include "opkiln/simd.h"

namespace opkiln::cpu::OPKILN_SIMD {

// From Zen 4 on, the hardware runs far ahead by itself, and a distant request only holds it up.
inline bool prefetches_eagerly() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

// For requests that would go through memory in order, Lines at a time, and are made far enough
// ahead for their order not to matter. A Xeon reads up to a quarter faster from several pages at
// once, so each of a turn's lines may come from another page: the same lines in the end.
template <int Lines>
class PageTurns {
 public:
  explicit PageTurns(bool wanted)
      : mask_(kPossible && wanted ? Lines * kPageBytes - 1 : 0),
        step_(kPossible && wanted ? kPageBytes : 64) {}

  // How much further ahead the requests must start.
  int64_t lead() const { return mask_ != 0 ? kPageBytes : 0; }

  // The address to ask for in place of line `index` from `at`.
  uintptr_t line(uintptr_t at, int index) const {
    if (!kPossible) return at + int64_t{64} * index;
    return at - (at & mask_) / Lines * (Lines - 1) + index * step_;
  }

 private:
  // Narrower vectors leave no instructions to spare.
  static constexpr bool kPossible = simd::kLanes == 16;
  static constexpr int64_t kPageBytes = 4096;

  uintptr_t mask_;
  int64_t step_;
};

}  // namespace opkiln::cpu::OPKILN_SIMD
