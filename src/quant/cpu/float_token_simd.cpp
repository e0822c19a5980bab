#include <algorithm>
#include <numeric>
#include <type_traits>

#include "kernels/cpu/in_order.h"
#include "quant/cpu/token_loop.h"

namespace opkiln::quant::OPKILN_SIMD {
namespace {

using cpu::OPKILN_SIMD::fma_in_order;
using cpu::OPKILN_SIMD::prefetch_after;

// Each code goes to the sum of its own step, so groups of 16 cost no second pass.
template <class Codes, int Steps>
struct ProductDots {
  static constexpr int kBits = Codes::kBits;
  // An FMA takes four cycles, so a tile needs several independent sums.
  static constexpr int kChains = std::max(4 / (Steps * kTileVectors), 1);

  const FloatStep* x;
  const LevelTable& table;

  ProductDots(const FloatStep* x, const LevelTable& table) : x(x), table(table) {}

  OPKILN_ALWAYS_INLINE void multiply(const uint32_t* tile, const Upcoming& upcoming,
                                     F32 (&dots)[Steps][kTileVectors]) const {
    // Or the compiler broadcasts the activations once for all streams, onto the stack.
    const FloatStep* steps = x;
    cpu::hide_invariant(steps);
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
        F32 codes = Codes::codes_at(tile + v * kLanes, index, table);
        if (v == 0 && index * kBits % kTileColumns < kBits) {
          prefetch_after(codes, upcoming(index * kBits / kTileColumns));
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

#if defined(__AVX512F__)

// Under 4 bits a nibble holds parts of several codes. What it adds to a sum is looked up whole, in
// a table that the streams share.
template <int Bits, int Steps>
struct NibbleDots {
  static constexpr int kChains = 2;
  static constexpr int kNibbles = cpu::OPKILN_SIMD::kNibbles;

  F32 tables[Bits][kNibbles];
  const FloatStep* x;

  NibbleDots(const FloatStep* x, const LevelTable& /*levels*/) : x(x) {
    OPKILN_UNROLL
    for (int low = 0; low < Bits; low += 2) {
      OPKILN_UNROLL
      for (int column = 0; column < kTileColumns; ++column) {
        const BitPosition at = locate(Bits, low, column);
        const I32 part = simd::lane_numbers() >> at.bit % 4 & ((1 << plane_width(Bits, low)) - 1);
        const F32 codes = simd::to_float(part << low);
        const F32 value = simd::splat(x[column * Steps / kTileColumns].values[column]);
        F32& table = tables[at.line][at.bit / 4];
        table = at.bit % 4 == 0 ? codes * value : simd::fma(codes, value, table);
      }
    }
  }

  OPKILN_ALWAYS_INLINE void multiply(const uint32_t* tile, const Upcoming& upcoming,
                                     F32 (&dots)[Steps][kTileVectors]) const {
    F32 chains[Steps][kChains];
    OPKILN_UNROLL
    for (int line = 0; line < Bits; ++line) {
      U32 words = simd::load(tile + line * kTileRows);
      prefetch_after(words, upcoming(line));
      OPKILN_UNROLL
      for (int nibble = 0; nibble < kNibbles; ++nibble) {
        const int step = column_of(0, nibble) * Steps / kTileColumns;
        const F32 term =
            _mm512_permutexvar_ps(bit_cast<__m512i>(words >> 4 * nibble), tables[line][nibble]);
        F32& sum = chains[step][nibble % kChains];
        sum = line == 0 && nibble < Steps * kChains ? term : sum + term;
        simd::pin(sum);
      }
    }
    OPKILN_UNROLL
    for (int step = 0; step < Steps; ++step) {
      dots[step][0] = chains[step][0] + chains[step][1] + x[step].start;
    }
  }
};

template <int Bits, int Steps>
using FloatDots = std::conditional_t<(Bits < 4), NibbleDots<Bits, Steps>,
                                     ProductDots<Format<Bits, false>, Steps>>;

#else

template <int Bits, int Steps>
using FloatDots = ProductDots<Format<Bits, false>, Steps>;

#endif

template <int, int Steps>
using LevelDots = ProductDots<TableFormat<true>, Steps>;
template <int, int Steps>
using ByteDots = ProductDots<TableFormat<false>, Steps>;

}  // namespace

TokenKernel<FloatStep>* float_token_kernel(const PackedMatrix& weights) {
  if constexpr (kLanes < 16) {
    if (streams_bytes(weights)) return table_token_kernel<ByteDots, FloatStep>(weights);
  }
  if (weights.has_table()) return table_token_kernel<LevelDots, FloatStep>(weights);
  return token_kernel<FloatDots, FloatStep>(weights);
}

}  // namespace opkiln::quant::OPKILN_SIMD
