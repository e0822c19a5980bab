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

// For requests that would go through memory in order, Lines at a time. A Xeon reads up to a quarter
// faster from several pages at once, so each of a turn's lines may come from another of the next
// pages: the same lines in the end. The nearer a page, the further along it is, so few lines wait.
template <int Lines>
class PageTurns {
  static constexpr int64_t kPageBytes = 4096;
  static constexpr int64_t kStep = kPageBytes - kPageBytes / Lines;
  // Narrower vectors leave no instructions to spare.
  static constexpr bool kPossible = simd::kLanes == 16;

 public:
  // A request may be this far ahead of its place in order.
  static constexpr int64_t kReach = Lines * kStep;

  explicit PageTurns(bool wanted)
      : mask_(kPossible && wanted ? kPageBytes - 1 : 0), step_(kPossible && wanted ? kStep : 64) {}

  bool are_taken() const { return mask_ != 0; }

  // The address to ask for in place of line `index` from `at`.
  uintptr_t line(uintptr_t at, int index) const {
    if (!kPossible) return at + int64_t{64} * index;
    return at - (at & mask_) / Lines * (Lines - 1) + (mask_ & kStep) + index * step_;
  }

  // A run starts with no turns behind it. Calls ask(address) for each line from `begin` on that the
  // turns before `end` would have asked for.
  template <class Ask>
  void catch_up(uintptr_t begin, uintptr_t end, const Ask& ask) const {
    for (uintptr_t at = begin - (are_taken() ? kReach : 0); at < end; at += 64 * Lines) {
      for (int index = 0; index < Lines; ++index) {
        if (line(at, index) >= begin) ask(line(at, index));
      }
    }
  }

 private:
  uintptr_t mask_;
  int64_t step_;
};

}  // namespace opkiln::cpu::OPKILN_SIMD
