// Whose tokens a step's rows are. A run is one sequence's, at positions that follow each other.
#pragma once

#include <cinttypes>
#include <cstdint>

#include "opkiln/op.h"

namespace opkiln::ops {

inline constexpr char kRunsDoc[] =
    "[1], the first position of the sequence in slot 0, or [R, 3]: each run's slot, first position "
    "and number of tokens. An op that writes state takes one run for each slot at most.";

struct Run {
  int64_t slot;  // Which sequence's state it uses.
  int64_t position;
  int64_t tokens;
};

// Reads a tensor as kRunsDoc describes it, which check_runs has passed, for a step of `tokens`.
class Runs {
 public:
  Runs(const TensorView& position, int64_t tokens) {
    if (position.rank == 2) {
      listed_ = static_cast<const Run*>(position.data);
      size_ = position.size(0);
    } else {
      lone_ = {0, *position.as<int64_t>(), tokens};
    }
  }

  int64_t size() const { return size_; }
  const Run* begin() const { return listed_ == nullptr ? &lone_ : listed_; }
  const Run* end() const { return begin() + size_; }
  const Run& operator[](int64_t index) const { return begin()[index]; }

 private:
  Run lone_{};
  const Run* listed_ = nullptr;
  int64_t size_ = 1;
};

inline Status check_runs(const TensorView& position, int64_t tokens, int64_t slots) {
  const bool is_lone = position.rank == 1 && position.size(0) == 1;
  OPKILN_REQUIRE(is_lone || (position.rank == 2 && position.size(1) == 3),
                 "position must have the shape [1] or [R, 3]");
  if (position.device != Device::kCpu) {
    constexpr int64_t kMost = 1 << 20;  // So that a GPU can count their rows in 32 bits.
    OPKILN_REQUIRE(tokens <= kMost && position.size(0) <= kMost,
                   "position can describe at most %" PRId64 " tokens and runs on a GPU", kMost);
    return Status::success();
  }
  int64_t left = tokens;
  for (const Run& run : Runs(position, tokens)) {
    OPKILN_REQUIRE(run.slot >= 0 && run.slot < slots, "position names slot %" PRId64 " of %" PRId64,
                   run.slot, slots);
    OPKILN_REQUIRE(run.position >= 0 && run.position <= INT32_MAX,
                   "position must be from 0 to 2^31 - 1, got %" PRId64, run.position);
    left = run.tokens >= 0 && run.tokens <= left ? left - run.tokens : -1;
  }
  OPKILN_REQUIRE(left == 0, "position's runs must hold the step's %" PRId64 " tokens", tokens);
  return Status::success();
}

}  // namespace opkiln::ops
