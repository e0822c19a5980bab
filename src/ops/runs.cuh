// A step's runs, for CUDA kernels. The host knows only how many there are, so nothing has checked
// them. A run of no tokens is unused, and the step's last tokens may be in no run: that is how a
// batch is padded to the shape of a CUDA graph.
#pragma once

#include <cstdint>

#include "opkiln/cuda.cuh"
#include "ops/runs.h"

namespace opkiln::ops {

// Its tokens are among the step's. Unless find_any() gave it slot -1, its position is not negative.
struct FoundRun {
  int slot = 0;
  int position = 0;
  int tokens = 0;       // 0 if there is no such run.
  int first_token = 0;  // In the step.
  int offset = 0;       // Which of its units was asked for.

  __device__ bool operator==(const FoundRun& other) const {
    return slot == other.slot && position == other.position && tokens == other.tokens &&
           first_token == other.first_token && offset == other.offset;
  }
};

// All 32 lanes of a warp search together. They read past L1, so a search ahead of
// await_earlier_kernels() leaves nothing stale for one after it.
class DeviceRuns {
 public:
  DeviceRuns(const TensorView& position, int64_t tokens)
      : numbers_(position.as<int64_t>()),
        is_listed_(position.rank == 2),
        size_(is_listed_ ? static_cast<int>(position.size(0)) : 1),
        tokens_(static_cast<int>(tokens)) {}

  int size() const { return size_; }

  __device__ FoundRun of_token(int token) const {
    return find(token, [](int tokens) { return tokens; });
  }

  // A run for each lane, from `first` on, as it is stored. Loading them waits for nothing.
  struct Words {
    int64_t values[3];
  };
  __device__ Words load(int first) const {
    if (size_ == 0) return {};
    const int lane = threadIdx.x % cuda::kWarpSize;
    const int64_t* run = numbers_ + int64_t{3} * min(first + lane, size_ - 1);
    return {__ldcg(run), __ldcg(run + is_listed_), __ldcg(run + 2 * is_listed_)};
  }

  // Each run has `units_of(its tokens)` units of work, numbered in order through the step.
  template <class Units>
  __device__ FoundRun find(int unit, const Units& units_of) const {
    return find(unit, units_of, load(0));
  }

  // The same, for a caller that has started load(0) earlier.
  template <class Units>
  __device__ FoundRun find(int unit, const Units& units_of, Words words) const {
    const FoundRun run = find_any(unit, INT32_MAX, units_of, words);
    return run.slot >= 0 ? run : FoundRun{};
  }

  // The same, for a kernel that writes zeros where there is no good run. A bad one has slot -1 and
  // is cut off at the step's end, and one more like it has the tokens that are left over.
  template <class Units>
  __device__ FoundRun find_any(int unit, int64_t slots, const Units& units_of) const {
    return find_any(unit, slots, units_of, load(0));
  }

  template <class Units>
  __device__ FoundRun find_any(int unit, int64_t slots, const Units& units_of, Words words) const {
    const auto checked = [&](const FoundRun& run, int first_token, int offset) {
      const int room = tokens_ - first_token;
      if (room <= 0 || offset >= units_of(run.tokens)) return FoundRun{};
      const bool is_good = run.slot < slots && run.position >= 0 && run.tokens <= room;
      return FoundRun{is_good ? run.slot : -1, run.position, min(run.tokens, room), first_token,
                      offset};
    };
    const auto left_over = [&](int2 before) {
      return checked({-1, 0, tokens_ - before.x}, before.x, unit - before.y);
    };
    if (size_ == 1) {
      const FoundRun run = read(words);
      const int units = units_of(run.tokens);
      return unit < units ? checked(run, 0, unit) : left_over({run.tokens, units});
    }
    const int lane = threadIdx.x % cuda::kWarpSize;
    int2 before = {};  // Tokens and units.
#pragma unroll 1
    for (int first = 0; first < size_ && before.x < tokens_; first += cuda::kWarpSize) {
      if (first > 0) words = load(first);
      const FoundRun own = first + lane < size_ ? read(words) : FoundRun{};
      int2 end = {own.tokens, units_of(own.tokens)};
#pragma unroll
      for (int distance = 1; distance < cuda::kWarpSize; distance *= 2) {
        const int2 lower = {__shfl_up_sync(cuda::kAllLanes, end.x, distance),
                            __shfl_up_sync(cuda::kAllLanes, end.y, distance)};
        if (lane >= distance) end = {end.x + lower.x, end.y + lower.y};
      }
      const unsigned later = __ballot_sync(cuda::kAllLanes, before.y + end.y > unit);
      const int source = later == 0 ? cuda::kWarpSize - 1 : __ffs(later) - 1;
      const auto take = [&](int value) { return __shfl_sync(cuda::kAllLanes, value, source); };
      before = {before.x + take(end.x), before.y + take(end.y)};
      if (later == 0) continue;
      const FoundRun run = {take(own.slot), take(own.position), take(own.tokens)};
      return checked(run, before.x - run.tokens, unit - before.y + units_of(run.tokens));
    }
    return left_over(before);
  }

 private:
  __device__ FoundRun read(const Words& words) const {
    const auto narrow = [](int64_t value) {
      return value >= 0 && value <= INT32_MAX ? static_cast<int>(value) : -1;
    };
    const auto [first, position, third] = words.values;
    const int64_t slot = is_listed_ ? first : 0;
    const int64_t tokens = is_listed_ ? third : tokens_;
    return {narrow(slot), narrow(position),
            tokens > tokens_ ? tokens_ + 1 : static_cast<int>(max(tokens, int64_t{0}))};
  }

  const int64_t* numbers_;
  int is_listed_;
  int size_;
  int tokens_;
};

}  // namespace opkiln::ops
