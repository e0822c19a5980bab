// Several products in one launch, as a mixture of experts has: each segment of the tokens takes its
// own rows of one tall weight. Only the GPU knows the segments' lengths.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/features.cuh"

namespace opkiln::quant::gpu {

// The tokens of one block, of which there may be none, and the first row of their weight.
struct TokenBlock {
  int first_token;
  int tokens;
  int first_row;
};

// Without `starts`, all the tokens take the whole weight.
struct Segments {
  const int* starts = nullptr;  // [count + 1]. Tokens past the last of these have no product.
  int count = 0;
  int rows = 0;

  // The most blocks of `size` that `tokens` can need, since no block spans two segments.
  int blocks(int tokens, int size) const {
    const int used = std::clamp(count, 1, tokens);
    return used + (tokens - used) / size;
  }

  // A whole warp calls this. With segments, it waits for the kernel that finds them.
  template <int Size>
  __device__ TokenBlock find(int block, int tokens) const {
    using cuda::kAllLanes;
    using cuda::kWarpSize;
    if (starts == nullptr) return {block * Size, min(Size, tokens - block * Size), 0};
    cuda::await_earlier_kernels(false);
    const auto blocks_of = [&](int at) { return (starts[at + 1] - starts[at] + Size - 1) / Size; };
    const int lane = threadIdx.x % kWarpSize;
    const int each = (count + kWarpSize - 1) / kWarpSize;
    int own = 0;
#pragma unroll 4
    for (int at = lane * each; at < min((lane + 1) * each, count); ++at) own += blocks_of(at);
    int end = own;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, end, distance);
      if (lane >= distance) end += earlier;
    }
    const int owner = __ffs(__ballot_sync(kAllLanes, block < end)) - 1;
    if (owner < 0) return {0, 0, 0};
    int segment = owner * each;
    block -= __shfl_sync(kAllLanes, end - own, owner);
    while (block >= blocks_of(segment)) block -= blocks_of(segment++);
    const int first = starts[segment] + block * Size;
    return {first, min(Size, starts[segment + 1] - first), segment * rows};
  }
};

}  // namespace opkiln::quant::gpu
