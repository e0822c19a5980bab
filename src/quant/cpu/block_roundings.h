// block_rounding for the blocks of a chunk, with a block in each lane.
#pragma once

#include "kernels/cpu/transpose.h"
#include "quant/activations.h"
#include "quant/cpu/tile_matrix.h"

namespace opkiln::quant::OPKILN_SIMD {

inline constexpr int kBlockVectors = kTileColumns / kLanes;

// A vector for each step of a chunk. A last chunk's spare ones are reduced too, and then ignored.
struct Partials {
  I32 lanes[kChunkSteps];

  // With `= {}`, GCC uses a string instruction that waits for every store before it.
  Partials() {
    I32 zero = {};
    simd::pin(zero);
    OPKILN_UNROLL
    for (int step = 0; step < kChunkSteps; ++step) lanes[step] = zero;
  }
};

// As integers, magnitudes keep their order and NaN is the greatest, so a maximum can't lose it.
OPKILN_ALWAYS_INLINE I32 magnitude_bits(F32 values) { return bit_cast<I32>(simd::abs(values)); }

class BlockRoundings {
 public:
  float scales[kChunkSteps];
  float inverses[kChunkSteps];

  OPKILN_ALWAYS_INLINE void measure(const float* values, int count) {
    const int blocks = count / kTileColumns;
    for (int block = 0; block < blocks; ++block) {
      const float* own = values + block * kTileColumns;
      I32 peak = magnitude_bits(simd::load(own));
      OPKILN_UNROLL
      for (int v = 1; v < kBlockVectors; ++v) {
        peak = simd::max(peak, magnitude_bits(simd::load(own + v * kLanes)));
      }
      peaks_.lanes[block] = peak;
    }
    for (int block = 0; block < blocks; block += kLanes) {
      const auto peak = bit_cast<F32>(cpu::OPKILN_SIMD::reduce_each(
          peaks_.lanes + block, [](I32 a, I32 b) { return simd::max(a, b); }));
      simd::store(scales + block, peak / 127);
      simd::store(inverses + block, peak > kSmallestPeak ? 127 / peak : F32{});
    }
  }

  // The scale carries a NaN or an infinity to the output. Other values fit int8 unclamped.
  OPKILN_ALWAYS_INLINE I32 round(int64_t block, F32 values) const {
    return scales[block] <= FLT_MAX ? simd::round_to_int(values * inverses[block]) : I32{};
  }

 private:
  Partials peaks_;
};

}  // namespace opkiln::quant::OPKILN_SIMD
