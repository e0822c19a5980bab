// How matrix products are cut into tasks. No cut changes the order of a sum, so results are the
// same at every thread count.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "opkiln/tensor_view.h"

namespace opkiln::cpu {

// Tokens for each task: at most `most`, and fewer if `strips` alone can't feed the threads.
// It is a multiple of `multiple`, the tokens of one microkernel.
inline int64_t tokens_per_task(int64_t tokens, int64_t most, int64_t multiple, int64_t strips,
                               int threads) {
  const int64_t wanted = threads > 1 ? ceil_div(4 * int64_t{threads}, strips) : 1;
  const int64_t blocks =
      std::max(ceil_div(tokens, most), std::min(wanted, tokens / (4 * multiple)));
  return round_up(ceil_div(tokens, blocks), multiple);
}

// Tasks that shrink, for items that each stream `bytes` from memory. A new task restarts the
// prefetchers, so the first are long; the last are short, so that the threads end together.
// Each wave of tasks, one for each thread, takes half of what is left.
class ShrinkingTasks {
 public:
  ShrinkingTasks(int64_t items, int64_t bytes, int threads) : items_(items) {
    constexpr int64_t kFewestBytes = 32768;
    // Among many threads, one is more likely to be late.
    const int64_t good_bytes = threads > 4 ? 32768 : 196608;
    threads_ = std::clamp<int64_t>(items * bytes / kFewestBytes, 1, threads);
    int64_t left = items;
    for (; threads_ > 1 && waves_ + 1 < kMostWaves; ++waves_) {
      const int64_t length = left / threads_ / 2;
      if (length * bytes < good_bytes) break;
      lengths_[waves_] = length;
      left -= length * threads_;
    }
    lengths_[waves_] = std::max<int64_t>(ceil_div(left, threads_), 1);
    count_ = waves_ * threads_ + ceil_div(left, lengths_[waves_]);
  }

  int64_t count() const { return count_; }

  // The first item of a task, and one past its last.
  std::pair<int64_t, int64_t> range(int64_t task) const {
    int64_t begin = 0;
    const int64_t* length = lengths_;
    for (; task >= threads_; task -= threads_) begin += *length++ * threads_;
    begin += task * *length;
    return {begin, std::min(begin + *length, items_)};
  }

 private:
  static constexpr int kMostWaves = 12;

  int64_t items_;
  int64_t threads_;
  int64_t count_;
  int waves_ = 0;  // Before the last.
  int64_t lengths_[kMostWaves];
};

// From one worker's `count` values of scratch to the next's. A page lies between them, or each
// core's prefetcher would keep taking the lines that its neighbour writes.
template <class T>
constexpr int64_t worker_pitch(int64_t count) {
  return count + ceil_div(4096, sizeof(T));
}

// Calls `body` with `count`, from 1 to Most, as a std::integral_constant.
template <int Most, class Body>
void visit_count(int64_t count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return visit_count<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>{});
}

}  // namespace opkiln::cpu
