// std::mt19937 for a block of threads.
#pragma once

#include <cstdint>

#include "ops/sample/draw.h"

namespace opkiln::ops::draw {

// A seed's numbers in [0, 1), from its `drawn`-th on. All of a block's threads, which must be at
// least kStride, make the same calls.
class BlockUniforms {
 public:
  static constexpr int kRing = 1024;

  __device__ BlockUniforms(uint32_t* shared_ring, uint32_t seed, int64_t drawn)
      : ring_(shared_ring), drawn_(drawn) {
    for (uint32_t at = 0; threadIdx.x == 0 && at < kState; ++at) {
      ring_[at] = seed;
      seed = 1812433253U * (seed ^ seed >> 30) + at + 1;
    }
  }

  __device__ double next() {
    const int64_t first = kState + 2 * drawn_++;
    __syncthreads();
    for (; made_ < first + 2; made_ += kStride) {
      if (threadIdx.x < kStride) {
        const int64_t from = made_ - kState + threadIdx.x;
        const uint32_t mixed = (word(from) & 0x80000000U) | (word(from + 1) & 0x7fffffffU);
        word(from + kState) =
            word(from + kState - kStride) ^ mixed >> 1 ^ (mixed % 2 != 0 ? 0x9908b0dfU : 0);
      }
      __syncthreads();
    }
    return uniform_of(tempered(word(first)), tempered(word(first + 1)));
  }

  __device__ int64_t drawn() const { return drawn_; }

 private:
  static constexpr int kState = 624;
  // A word depends on none of this many before it, so they are made at once.
  static constexpr int kStride = 227;

  __device__ uint32_t& word(int64_t index) const { return ring_[index & (kRing - 1)]; }

  __device__ static uint32_t tempered(uint32_t y) {
    y ^= y >> 11;
    y ^= y << 7 & 0x9d2c5680U;
    y ^= y << 15 & 0xefc60000U;
    return y ^ y >> 18;
  }

  uint32_t* ring_;
  int64_t drawn_;
  int64_t made_ = kState;
};

}  // namespace opkiln::ops::draw
