// Reorders the prefetches of one run of memory, so that several pages are read at once. A Xeon then
// reads up to a quarter faster.
#pragma once

#include <cstdint>

#include "kernels/cpu/tuning.h"

namespace opkiln::cpu::OPKILN_SIMD {

// A batch is Lines prefetches, which would be consecutive. Interleaved, each goes to another of the
// next pages: the same lines in the end. The nearer a page, the further along it is, so few lines
// wait in the cache.
template <int Lines>
class PageInterleave {
  static constexpr int64_t kPageBytes = 4096;
  static constexpr int64_t kStep = kPageBytes - kPageBytes / Lines;
  // Narrower vectors leave no instructions to spare.
  static constexpr bool kPossible = kCompiledTuning.interleaves_pages;

 public:
  // A prefetch may be this far ahead of where it would be in order.
  static constexpr int64_t kReach = Lines * kStep;

  explicit PageInterleave(bool wanted)
      : mask_(kPossible && wanted ? kPageBytes - 1 : 0), step_(kPossible && wanted ? kStep : 64) {}

  bool is_on() const { return mask_ != 0; }

  // The address to prefetch for line `index` of the batch that starts at `at`.
  uintptr_t line(uintptr_t at, int index) const {
    if (!kPossible) return at + int64_t{64} * index;
    return at - (at & mask_) / Lines * (Lines - 1) + (mask_ & kStep) + index * step_;
  }

  // A run starts with no batches behind it. Calls prefetch(address) for each line from `begin` on
  // that the batches before `end` would have covered.
  template <class Prefetch>
  void catch_up(uintptr_t begin, uintptr_t end, const Prefetch& prefetch) const {
    for (uintptr_t at = begin - (is_on() ? kReach : 0); at < end; at += 64 * Lines) {
      for (int index = 0; index < Lines; ++index) {
        if (line(at, index) >= begin) prefetch(line(at, index));
      }
    }
  }

 private:
  uintptr_t mask_;
  int64_t step_;
};

}  // namespace opkiln::cpu::OPKILN_SIMD
