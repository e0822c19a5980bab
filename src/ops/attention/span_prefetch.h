// What attention prefetches while it multiplies a span: the cache lines that it will read next.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cpu/float_rows.h"
#include "kernels/cpu/in_order.h"
#include "kernels/cpu/page_interleave.h"

namespace opkiln::ops::OPKILN_SIMD::softmax_detail {

// A schedule gives the addresses of a batch of this many lines, and then moves to the next batch.
inline constexpr int kBatchLines = simd::kLanes == 16 ? 8 : 4;
inline constexpr int kBatchBytes = 64 * kBatchLines;

// The schedule of one run of memory.
class OneRun {
 public:
  explicit OneRun(const void* start) : at_(reinterpret_cast<uintptr_t>(start)) {}
  uintptr_t line(int index) const { return at_ + int64_t{64} * index; }
  void next_batch() { at_ += kBatchBytes; }

 private:
  uintptr_t at_;
};

// The schedule of keys and values, which alternate line by line.
class KeysAndValues {
 public:
  // For a span of `bytes` of each, which `later` bytes follow. Little past those is prefetched.
  KeysAndValues(const void* keys, const void* values, int64_t bytes, int64_t later)
      : pages_(cpu::OPKILN_SIMD::tuning().interleaves_pages && later >= Pages::kReach),
        at_(reinterpret_cast<uintptr_t>(keys) +
            (pages_.is_on() ? bytes / 4 : std::min(bytes, later))),
        to_values_(reinterpret_cast<uintptr_t>(values) - reinterpret_cast<uintptr_t>(keys)) {}

  uintptr_t line(int index) const { return pages_.line(at_, index / 2) + index % 2 * to_values_; }
  void next_batch() { at_ += kBatchBytes / 2; }

  // Prefetches what lies between `keys` and the first batch.
  void catch_up(const void* keys) const {
    pages_.catch_up(reinterpret_cast<uintptr_t>(keys), at_, [&](uintptr_t key) {
      cpu::OPKILN_SIMD::prefetch_address(key, 1);
      cpu::OPKILN_SIMD::prefetch_address(key + to_values_, 1);
    });
  }

 private:
  using Pages = cpu::OPKILN_SIMD::PageInterleave<kBatchLines / 2>;

  Pages pages_;
  uintptr_t at_;
  uintptr_t to_values_;
};

// Prefetches as many bytes as step `step` of an unrolled loop has read, once `result` is known.
// The loop must read whole batches.
template <int StepBytes, class Schedule>
OPKILN_ALWAYS_INLINE void keep_pace(Schedule& schedule, int step, simd::F32& result) {
  const int end_line = (step + 1) * StepBytes / 64;
  OPKILN_UNROLL
  for (int line = step * StepBytes / 64; line < end_line; ++line) {
    cpu::OPKILN_SIMD::prefetch_after(result, schedule.line(line % kBatchLines));
    if ((line + 1) % kBatchLines == 0) schedule.next_batch();
  }
}

}  // namespace opkiln::ops::OPKILN_SIMD::softmax_detail
