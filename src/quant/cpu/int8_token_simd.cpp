#include "quant/cpu/dot/dot.h"
#include "quant/cpu/token_loop.h"

namespace opkiln::quant::OPKILN_SIMD {
namespace {

template <int Bits, int Steps>
struct Int8Dots {
  const Int8Step* x;

  explicit Int8Dots(const Int8Step* x) : x(x) {}

  OPKILN_ALWAYS_INLINE void multiply(const uint32_t* tile, const Upcoming& upcoming,
                                     F32 (&dots)[Steps][kTileVectors]) const {
#if defined(__AVX512VNNI__)
    if constexpr (Bits <= 4) return multiply_in_place(tile, upcoming, dots);
#endif
    OPKILN_UNROLL
    for (int step = 0; step < Steps; ++step) {
      I32 sums[1][kTileVectors];
      Dot<Bits>::template multiply<kQuads, true>(
          [&](int index, int v) {
            return step == 0 ? streamed_operand<Bits>(tile, index, v, upcoming)
                             : operand_of<Bits>(tile + v * kLanes, index);
          },
          x + step, sums);
      OPKILN_UNROLL
      for (int v = 0; v < kTileVectors; ++v) dots[step][v] = simd::to_float(sums[0][v]);
    }
  }

#if defined(__AVX512VNNI__)
  // The high nibbles are multiplied where they lie, and their sum is shifted down once.
  OPKILN_ALWAYS_INLINE void multiply_in_place(const uint32_t* tile, const Upcoming& upcoming,
                                              F32 (&dots)[Steps][kTileVectors]) const {
    I32 sums[Steps][2] = {};
    OPKILN_UNROLL
    for (int step = 0; step < Steps; ++step) sums[step][0] = simd::splat(x[step].start);
    OPKILN_UNROLL
    for (int j = 0; j < 4; ++j) {
      U32 line = unmasked_nibble_line<Bits>(tile, j);
      if (j < Bits) cpu::OPKILN_SIMD::prefetch_after(line, upcoming(j));
      OPKILN_UNROLL
      for (int high = 0; high < 2; ++high) {
        const U32 codes = line & 0x01010101U * ((1U << Bits) - 1) << 4 * high;
        OPKILN_UNROLL
        for (int step = 0; step < Steps; ++step) {
          sums[step][high] = add_dots(sums[step][high], codes, x[step].quads[j + 4 * high]);
        }
      }
    }
    OPKILN_UNROLL
    for (int step = 0; step < Steps; ++step) {
      dots[step][0] = simd::to_float(sums[step][0] + (sums[step][1] >> 4));
    }
  }
#endif
};

#if defined(__AVX2__) && !defined(__AVX512VNNI__)
// With the middle bytes of each quad exchanged, each int16 sum belongs to one half of the tile. So
// one pass serves both steps.
template <int Bits>
struct Int8Dots<Bits, 2> {
  const Int8Step* x;
  int32_t quads[kQuads];

  static OPKILN_ALWAYS_INLINE U32 part_halves(U32 quads) {
    const auto first_bytes = bit_cast<U32>(simd::lane_numbers() & 3) * 0x04040404U;
    return simd::shuffle_bytes(quads, first_bytes + 0x03010200U);
  }

  explicit Int8Dots(const Int8Step* x) : x(x) {
    const I32 both = simd::load(x[0].quads) | simd::load(x[1].quads);
    simd::store(quads, bit_cast<I32>(part_halves(bit_cast<U32>(both))));
    cpu::keep_in_memory(quads);  // A broadcast from memory is cheaper than one from a register.
  }

  OPKILN_ALWAYS_INLINE void multiply(const uint32_t* tile, const Upcoming& upcoming,
                                     F32 (&dots)[2][kTileVectors]) const {
    constexpr int kRun = Dot<Bits>::kRun;
    OPKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      uint32_t lines[Bits * kTileRows];
      OPKILN_UNROLL
      for (int at = 0; at < Bits * kTileRows; at += kTileRows) {
        simd::store(lines + at, part_halves(simd::load(tile + at + v * kLanes)));
      }
      __m256i run = {};
      I32 sums[2] = {simd::splat(x[0].start), simd::splat(x[1].start)};
      OPKILN_UNROLL
      for (int index = 0; index < kQuads; ++index) {
        const __m256i products =
            _mm256_maddubs_epi16(bit_cast<__m256i>(operand_of<Bits>(lines, index)),
                                 _mm256_set1_epi32(quads[Dot<Bits>::quad_of(index, kQuads)]));
        run = index % kRun == 0 ? products : _mm256_add_epi16(run, products);
        simd::pin(run);
        constexpr int kCount = kTileVectors * kQuads;
        const int done = (v * kQuads + index) * Bits;
        if (done % kCount < Bits) cpu::OPKILN_SIMD::prefetch_after(run, upcoming(done / kCount));
        if ((index + 1) % kRun != 0) continue;
        OPKILN_UNROLL
        for (int half = 0; half < 2; ++half) {
          sums[half] += bit_cast<I32>(_mm256_madd_epi16(run, _mm256_set1_epi32(1 << 16 * half)));
        }
      }
      dots[0][v] = simd::to_float(sums[0]);
      dots[1][v] = simd::to_float(sums[1]);
    }
  }
};
#endif

}  // namespace

TokenKernel<Int8Step>* int8_token_kernel(const PackedMatrix& weights) {
  return token_kernel<Int8Dots, Int8Step>(weights);
}

}  // namespace opkiln::quant::OPKILN_SIMD
