#include <cstring>
#include <type_traits>

#include "quant/cpu/dot/dot.h"
#include "quant/cpu/token_loop.h"

namespace opkiln::quant::OPKILN_SIMD {
namespace {

template <class Dot, int Steps, class = void>
struct Int8Dots {
  const Int8Step* x;
  const LevelTable& table;

  Int8Dots(const Int8Step* x, const LevelTable& table) : x(x), table(table) {}

  OPKILN_ALWAYS_INLINE void multiply(const uint32_t* tile, const Upcoming& upcoming,
                                     F32 (&dots)[Steps][kTileVectors]) const {
    OPKILN_UNROLL
    for (int step = 0; step < Steps; ++step) {
      StepDots sums[1][kTileVectors];
      Dot::template multiply<kQuads, true>(
          [&](int index, int v) {
            return step == 0 ? streamed_operand<Dot>(tile, index, v, table, upcoming)
                             : operand_of<Dot>(tile + v * kLanes, index, table);
          },
          x + step, sums);
      OPKILN_UNROLL
      for (int v = 0; v < kTileVectors; ++v) dots[step][v] = as_floats(sums[0][v]);
    }
  }
};

#if defined(__x86_64__)
// The high nibbles are multiplied where they lie, and their sum is shifted down once.
template <int Bits, int Steps>
struct Int8Dots<VnniDot<Bits>, Steps, std::enable_if_t<Bits <= 4>> {
  const Int8Step* x;

  Int8Dots(const Int8Step* x, const LevelTable& /*table*/) : x(x) {}

  OPKILN_ALWAYS_INLINE void multiply(const uint32_t* tile, const Upcoming& upcoming,
                                     F32 (&dots)[Steps][kTileVectors]) const {
    OPKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      I32 sums[Steps][2] = {};
      OPKILN_UNROLL
      for (int step = 0; step < Steps; ++step) sums[step][0] = simd::splat(x[step].start);
      OPKILN_UNROLL
      for (int j = 0; j < 4; ++j) {
        U32 line = unmasked_nibble_line<Bits>(tile + v * kLanes, j);
        if (j < Bits && j * kTileVectors / 4 == v) {
          cpu::OPKILN_SIMD::prefetch_after(line, upcoming(j));
        }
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
        dots[step][v] = simd::to_float(sums[step][0] + (sums[step][1] >> 4));
      }
    }
  }
};

// Two products of whole bytes fit int16 if the unsigned factors are at most 128. So those are the
// activations' magnitudes, and their signs go to the levels: fewer instructions than two planes.
template <>
struct Int8Dots<TableDot<MaddubsDot, 8>, 1> {
  const Int8Step* x;
  const LevelTable& table;
  uint32_t magnitudes[kQuads];

  Int8Dots(const Int8Step* x, const LevelTable& table) : x(x), table(table) {
    const __m256i values = _mm256_abs_epi8(simd::load_as<__m256i>(x->quads));
    std::memcpy(magnitudes, &values, sizeof(magnitudes));
    cpu::keep_in_memory(magnitudes);
  }

  static OPKILN_ALWAYS_INLINE I32 with_signs(U32 levels, I32 quads) {
#if defined(__AVX512F__)
    const auto bytes = bit_cast<__m512i>(levels);
    const __mmask64 negative = _mm512_movepi8_mask(bit_cast<__m512i>(quads));
    return bit_cast<I32>(_mm512_mask_sub_epi8(bytes, negative, __m512i{}, bytes));
#else
    return bit_cast<I32>(_mm256_sign_epi8(bit_cast<__m256i>(levels), bit_cast<__m256i>(quads)));
#endif
  }

  OPKILN_ALWAYS_INLINE void multiply(const uint32_t* tile, const Upcoming& upcoming,
                                     F32 (&dots)[1][kTileVectors]) const {
    using Codes = MaddubsDot<4>;
    // Or the compiler broadcasts the activations once for all streams, onto the stack.
    const Int8Step* step = x;
    const uint32_t* sizes = magnitudes;
    cpu::hide_invariant(step);
    cpu::hide_invariant(sizes);
    I32 sums[kTileVectors] = {};
    OPKILN_UNROLL
    for (int index = 0; index < kQuads; ++index) {
      const int quad = Codes::quad_of(index, kQuads);
      OPKILN_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const U32 codes = streamed_operand<Codes>(tile, index, v, table, upcoming);
        const I32 levels = with_signs(simd::shuffle_bytes(table.signed_bytes, codes),
                                      simd::splat(step->quads[quad]));
        sums[v] +=
            multiply_pairs(multiply_pairs(simd::splat(sizes[quad]), levels), simd::splat(0x10001));
        simd::pin(sums[v]);
      }
    }
    OPKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) dots[0][v] = simd::to_float(sums[v]);
  }
};

// For the Dots that sum runs in int16. With the middle bytes of each quad exchanged, each int16 sum
// belongs to one half of the tile. So one pass serves both steps.
template <class Dot>
struct Int8Dots<Dot, 2, std::enable_if_t<Dot::kPlanes == 1 && (Dot::kRun > 0)>> {
  static constexpr int kBits = Dot::kBits;
  const Int8Step* x;
  const LevelTable& table;
  int32_t quads[kQuads];

  static OPKILN_ALWAYS_INLINE U32 part_halves(U32 quads) {
    const auto first_bytes = bit_cast<U32>(simd::lane_numbers() & 3) * 0x04040404U;
    return simd::shuffle_bytes(quads, first_bytes + 0x03010200U);
  }

  Int8Dots(const Int8Step* x, const LevelTable& table) : x(x), table(table) {
    const auto load = [](const Int8Step& step) { return simd::load_as<__m256i>(step.quads); };
    const __m256i order = _mm256_set_epi64x(0x0f0d0e0c0b090a08, 0x0705060403010200,
                                            0x0f0d0e0c0b090a08, 0x0705060403010200);
    const __m256i parted = _mm256_shuffle_epi8(load(x[0]) | load(x[1]), order);
    std::memcpy(quads, &parted, sizeof(quads));
    cpu::keep_in_memory(quads);  // A broadcast from memory is cheaper than one from a register.
  }

  OPKILN_ALWAYS_INLINE void multiply(const uint32_t* tile, const Upcoming& upcoming,
                                     F32 (&dots)[2][kTileVectors]) const {
    constexpr int kRun = Dot::kRun;
    OPKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      uint32_t lines[kBits * kTileRows];
      OPKILN_UNROLL
      for (int at = 0; at < kBits * kTileRows; at += kTileRows) {
        simd::store(lines + at, part_halves(simd::load(tile + at + v * kLanes)));
      }
      I16 run = {};
      I32 sums[2] = {simd::splat(x[0].start), simd::splat(x[1].start)};
      OPKILN_UNROLL
      for (int index = 0; index < kQuads; ++index) {
        const I16 products = multiply_pairs(operand_of<Dot>(lines, index, table),
                                            simd::splat(quads[Dot::quad_of(index, kQuads)]));
        run = index % kRun == 0 ? products : run + products;
        simd::pin(run);
        constexpr int kCount = kTileVectors * kQuads;
        const int done = (v * kQuads + index) * kBits;
        if (done % kCount < kBits) cpu::OPKILN_SIMD::prefetch_after(run, upcoming(done / kCount));
        if ((index + 1) % kRun != 0) continue;
        OPKILN_UNROLL
        for (int half = 0; half < 2; ++half) {
          sums[half] += multiply_pairs(run, simd::splat(1 << 16 * half));
        }
      }
      dots[0][v] = simd::to_float(sums[0]);
      dots[1][v] = simd::to_float(sums[1]);
    }
  }
};
#endif

template <class Family>
struct DotsOf {
  template <int Bits, int Steps>
  using Type = Int8Dots<typename Family::template Of<Bits>, Steps>;
};

template <class Dot>
struct TableDotsOf {
  template <int, int Steps>
  using Type = Int8Dots<Dot, Steps>;
};

}  // namespace

TokenKernel<Int8Step>* int8_token_kernel(const PackedMatrix& weights, Isa isa) {
  return visit_dot_family(isa, [&](auto family) {
    if (weights.has_table()) {
      return family.visit_table(weights.table, [&](auto dot) {
        return table_token_kernel<TableDotsOf<decltype(dot)>::template Type, Int8Step>(weights);
      });
    }
    return token_kernel<DotsOf<decltype(family)>::template Type, Int8Step>(weights);
  });
}

}  // namespace opkiln::quant::OPKILN_SIMD
