#include <algorithm>
#include <numeric>

#include "backends/cpu/in_order.h"
#include "quant/cpu/token_loop.h"

namespace opkiln::quant::OPKILN_SIMD {
namespace {

using cpu::OPKILN_SIMD::fma_in_order;
using cpu::OPKILN_SIMD::prefetch_after;

// Each code goes to the sum of its own step, so groups of 16 cost no second pass.
template <int Bits, int Steps>
struct FloatDots {
  using Codes = Format<Bits, false>;
  // An FMA takes four cycles, so a tile needs several independent sums.
  static constexpr int kChains = std::max(4 / (Steps * kTileVectors), 1);

  const FloatStep* x;

  explicit FloatDots(const FloatStep* x) : x(x) {}

  OPKILN_ALWAYS_INLINE void multiply(const uint32_t* tile, const Upcoming& upcoming,
                                     F32 (&dots)[Steps][kTileVectors]) const {
    // Or the compiler broadcasts the activations once for all streams, onto the stack.
    const FloatStep* steps = x;
    asm volatile("" : "+r"(steps));
    F32 chains[Steps][kTileVectors][kChains] = {};
    OPKILN_UNROLL
    for (int at = 0; at < Steps * kTileVectors; ++at) {
      chains[at % Steps][at / Steps][0] = simd::splat(steps[at % Steps].start);
    }
    OPKILN_UNROLL
    for (int index = 0; index < kTileColumns; ++index) {
      const int column = Codes::column_at(index);
      const int step = column * Steps / kTileColumns;
      OPKILN_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        F32 codes = Codes::codes_at(tile + v * kLanes, index);
        if (v == 0 && index * Bits % kTileColumns < Bits) {
          prefetch_after(codes, upcoming(index * Bits / kTileColumns));
        }
        F32& sum = chains[step][v][index % kChains];
        sum = fma_in_order(codes, steps[step].values[column], sum);
      }
    }
    OPKILN_UNROLL
    for (int at = 0; at < Steps * kTileVectors; ++at) {
      const F32* sums = chains[at % Steps][at / Steps];
      dots[at % Steps][at / Steps] = std::accumulate(sums + 1, sums + kChains, sums[0]);
    }
  }
};

}  // namespace

TokenKernel<FloatStep>* float_token_kernel(const PackedMatrix& weights) {
  return token_kernel<FloatDots, FloatStep>(weights);
}

}  // namespace opkiln::quant::OPKILN_SIMD
