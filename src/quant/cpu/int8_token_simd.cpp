// The streams are unrolled and a constant distance apart, and no form is looked up in the loop.
// Every instruction saved leaves room for more reads in flight.
#include "quant/cpu/int8_token.h"

#include "quant/cpu/int8_dot.h"
#include "quant/visit_bits.h"

namespace opkiln::quant::OPKILN_SIMD {
namespace {

constexpr int kScalesAhead = 256;

// Four streams keep a Zen's own prefetcher busy, and a distant request would only hold it up.
int64_t codes_ahead(int streams) {
  if (kLanes == 16) return 2048;
  return streams > 2 ? 512 : 1024;
}

template <int Bits>
__attribute__((flatten)) void multiply_token(const TileMatrix& weights, const Chunk* chunks,
                                             int streams, const Int8Step* x, float* sums) {
  const Chunk& second = chunks[streams > 1 ? 1 : 0];
  const int64_t tile_spacing = second.tiles - chunks->tiles;
  const int64_t group_spacing = second.scales.stored - chunks->scales.stored;
  const Float16* const scales = chunks->scales.stored;
  const Float16* const offsets = chunks->offsets.stored;
  const int group_shift = weights.group_shift;
  const int64_t ahead = codes_ahead(streams);
  F32 totals[kMostStreams][kTileVectors] = {};
  for (int64_t step = 0, steps = chunks->steps; step < steps; ++step, ++x) {
    const uint32_t* tile = chunks->tiles + step * Bits * kTileRows;
    int64_t group = (step >> group_shift) * kTileRows;
    OPKILN_UNROLL
    for (int stream = 0; stream < kMostStreams; ++stream) {
      const auto add = [&](const Float16* values, const auto& term) __attribute__((always_inline)) {
        prefetch(values + group, kScalesAhead, 1);
        OPKILN_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          totals[stream][v] = term(v, simd::load(values + group + v * kLanes), totals[stream][v]);
        }
      };
      prefetch(tile, ahead, kTileBytes<Bits>);
      I32 dots[1][kTileVectors];
      Dot<Bits>::multiply(
          [&](int index, int v) { return Dot<Bits>::operand(tile + v * kLanes, index); }, x, dots);
      add(scales, [&](int v, F32 scale, F32 total) {
        return simd::fma(simd::to_float(dots[0][v]), scale * x->scale, total);
      });
      if (__builtin_expect(offsets != nullptr, Bits == 1)) {
        add(offsets, [&](int /*v*/, F32 offset, F32 total) {
          return simd::fma(offset, simd::splat(x->sum), total);
        });
      }
      if (stream + 1 == streams) break;
      tile += tile_spacing;
      group += group_spacing;
      // Or the compiler keeps each stream's addresses, on the stack.
      asm("" : "+r"(tile), "+r"(group));
    }
  }
  OPKILN_UNROLL
  for (int at = 0; at < kMostStreams * kTileVectors; ++at) {
    simd::store(sums + at * kLanes, totals[at / kTileVectors][at % kTileVectors]);
  }
}

}  // namespace

StreamKernel<Int8Step>* int8_token_kernel(const TileMatrix& weights) {
  if (!weights.is_read_in_place || weights.step_shift != 0) return nullptr;
  return visit_bits(weights.bits, [](auto bits) { return &multiply_token<bits()>; });
}

}  // namespace opkiln::quant::OPKILN_SIMD
