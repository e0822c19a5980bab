// Finds a block's run on the GPU, where the host can't read the runs to size a grid or check them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "opkiln/cuda.cuh"
#include "ops/runs.h"

namespace opkiln::ops {

// A run and its place in the step. It has no tokens if the search found none.
struct PlacedRun {
  int slot;  // Negative for rows that have no state to use. They get zeros.
  bool is_fresh;
  int first_row;
  int tokens;
  int first_piece;
};

// Runs of `fewest` tokens or more are cut into pieces of `tokens`, numbered through the step.
struct Pieces {
  int tokens;
  int fewest;
};

// Each run is cut off at the step's end. One more run, with no slot, takes the rows left over.
// All lanes of a warp must search together.
class RunSearch {
 public:
  static constexpr int64_t kMostTokens = 1 << 25;  // So that a warp's sums fit an int.

  static Status check(int64_t tokens) {
    OPKILN_REQUIRE(tokens <= kMostTokens, "on CUDA, a step takes at most 2^25 tokens");
    return Status::success();
  }

  RunSearch(const TensorView& position, int64_t tokens, int64_t slots)
      : numbers_(position.as<int64_t>()),
        listed_(position.rank == 2 ? position.size(0) : -1),
        slots_(slots),
        tokens_(static_cast<int>(tokens)) {}

  __host__ __device__ int64_t size() const { return listed_ < 0 ? 1 : listed_ + 1; }

  int64_t most_pieces(Pieces pieces) const {
    const int64_t runs = std::min<int64_t>(size(), tokens_ / pieces.fewest);
    return runs == 0 ? 0 : (tokens_ - runs) / pieces.tokens + runs;
  }

  __device__ PlacedRun run(int64_t wanted, Pieces pieces) const {
    return find(pieces, [=](int64_t index, int, int) { return index == wanted; });
  }

  __device__ PlacedRun run_of_piece(int piece, Pieces pieces) const {
    return find(pieces, [=](int64_t, int first, int end) { return piece >= first && piece < end; });
  }

 private:
  // Past L1, since a kernel that starts early may look once before the runs are final.
  __device__ Run read(int64_t index) const {
    if (listed_ < 0) return {0, __ldcg(numbers_), tokens_};
    if (index >= listed_) return {-1, 0, tokens_};
    const int64_t* run = numbers_ + 3 * index;
    return {__ldcg(run), __ldcg(run + 1), __ldcg(run + 2)};
  }

  __device__ static int sum_through_lane(int value, int lane) {
#pragma unroll
    for (int distance = 1; distance < cuda::kWarpSize; distance *= 2) {
      const int earlier = __shfl_up_sync(cuda::kAllLanes, value, distance);
      if (lane >= distance) value += earlier;
    }
    return value;
  }

  template <class Matches>
  __device__ PlacedRun find(Pieces pieces, const Matches& matches) const {
    const int lane = threadIdx.x % cuda::kWarpSize;
    const auto of = [](int value, int from) { return __shfl_sync(cuda::kAllLanes, value, from); };
    int rows_before = 0;
    int pieces_before = 0;
    for (int64_t first = 0; first < size(); first += cuda::kWarpSize) {
      const Run run = read(first + lane);
      const auto asked = static_cast<int>(std::clamp<int64_t>(run.tokens, 0, tokens_));
      const int first_row = min(rows_before + sum_through_lane(asked, lane) - asked, tokens_);
      const int tokens = min(asked, tokens_ - first_row);
      const int count = tokens < pieces.fewest ? 0 : (tokens + pieces.tokens - 1) / pieces.tokens;
      const int end = pieces_before + sum_through_lane(count, lane);
      const bool has_state = run.slot >= 0 && run.slot < slots_ && run.position >= 0;
      const unsigned found =
          __ballot_sync(cuda::kAllLanes, matches(first + lane, end - count, end));
      if (found != 0) {
        const int from = __ffs(found) - 1;
        return {of(has_state ? static_cast<int>(run.slot) : -1, from),
                of(run.position == 0, from) != 0, of(first_row, from), of(tokens, from),
                of(end - count, from)};
      }
      rows_before = of(first_row + tokens, cuda::kWarpSize - 1);
      pieces_before = of(end, cuda::kWarpSize - 1);
    }
    return {};
  }

  const int64_t* numbers_;
  int64_t listed_;  // Negative for a lone position.
  int64_t slots_;
  int tokens_;
};

}  // namespace opkiln::ops
