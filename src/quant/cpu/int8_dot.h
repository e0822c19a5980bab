// The integer dot product of one step, which is all that differs between instruction sets.
//
// Dot<Bits>::operand() unpacks one of a tile's kOperands vectors. multiply() takes those through
// operand(index, vector) and gives, for Vectors x Tokens sums, start + codes . activations.
// A panel is kPanelVectors wide, holds the operands of PanelDot<Bits>, and is multiplied by
// kPanelTokens at a time. Widths of one kClass share its kernel.
#pragma once

#include <algorithm>
#include <cstdint>

#include "quant/cpu/int8_steps.h"
#include "quant/cpu/unpack.h"

namespace opkiln::quant::OPKILN_SIMD {

#if defined(__AVX512VNNI__)

inline constexpr int kPanelVectors = 2;

template <int Bits>
struct Dot {
  static constexpr int kClass = 8;
  static constexpr int kOperands = kQuads;
  static constexpr int kCodeBias = 0;
  // 12 integer and 12 float sums stay in registers.
  static constexpr int kPanelTokens = 6;

  static OPKILN_ALWAYS_INLINE U32 operand(const uint32_t* words, int index) {
    return unpack_quad<Bits>(words, index);
  }

  template <int Tokens, int Vectors, class Operand>
  static OPKILN_ALWAYS_INLINE void multiply(const Operand& operand, const Int8Step* x,
                                            I32 (&sums)[Tokens][Vectors]) {
    // A lone sum would wait on itself eight times over, so it is made in two halves.
    constexpr bool kHalves = Tokens * Vectors == 1;
    I32 first_half = {};
    OPKILN_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      if (kHalves && quad == kQuads / 2) std::swap(first_half, sums[0][0]);
      U32 codes[Vectors];
      OPKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) codes[v] = operand(quad, v);
      OPKILN_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const Int8Step& step = x[t * kChunkSteps];
        const I32 values = simd::splat(step.quads[quad]);
        OPKILN_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          if (quad == 0) sums[t][v] = simd::splat(step.start);
          // As an intrinsic, GCC 12 copies the sum to another register and back around each use.
          if constexpr (Vectors == 1) {
            asm("vpdpbusd %2%{1to16%}, %1, %0"
                : "+v"(sums[t][v])
                : "v"(codes[v]), "m"(step.quads[quad]));
          } else {
            asm("vpdpbusd %2, %1, %0" : "+v"(sums[t][v]) : "v"(codes[v]), "v"(values));
          }
        }
      }
    }
    if (kHalves) sums[0][0] += first_half;
  }
};

#elif defined(__AVX2__)

inline constexpr int kPanelVectors = 2;

// vpmaddubsw adds two products in int16, and those results are summed in int16 for as long as they
// can't overflow: 8 of them at 4 bits (8 * 2 * 15 * 128 < 2^15), 4 at 5, 2 at 6 and 1 at 7.
// At 8 bits even one could saturate, so the two planes are multiplied apart.
template <int Bits>
struct Dot {
  static constexpr int kClass = std::max(Bits, 4);
  static constexpr int kOperands = Bits == 8 ? 2 * kQuads : kQuads;
  static constexpr int kCodeBias = 0;
  static constexpr int kRun = Bits == 8 ? 8 : 128 >> kClass;
  // Where a step has several runs, its int32 sums need registers too.
  static constexpr int kPanelTokens = kClass == 5 || kClass == 6 ? 3 : 4;

  using I16 = int16_t __attribute__((vector_size(32)));

  // The two quads of a line follow each other, so that it need not wait in a register.
  static constexpr int quad_of(int index) { return index % kQuads / 2 + index % 2 * 4; }

  static OPKILN_ALWAYS_INLINE U32 operand(const uint32_t* words, int index) {
    if (Bits == 8) return unpack_quad<4>(words + index / kQuads * 4 * kTileRows, quad_of(index));
    return unpack_quad<Bits>(words, quad_of(index));
  }

  template <int Tokens, int Vectors, class Operand>
  static OPKILN_ALWAYS_INLINE void multiply(const Operand& operand, const Int8Step* x,
                                            I32 (&sums)[Tokens][Vectors]) {
    I16 runs[Tokens][Vectors] = {};
    OPKILN_UNROLL
    for (int index = 0; index < kOperands; ++index) {
      // Or the compiler keeps the first plane's broadcasts for the second, on the stack.
      if (Tokens > 1 && index == kQuads) asm("" : "+r"(x));
      U32 codes[Vectors];
      OPKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) codes[v] = operand(index, v);
      OPKILN_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const Int8Step& step = x[t * kChunkSteps];
        const __m256i values = _mm256_set1_epi32(step.quads[quad_of(index)]);
        OPKILN_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const auto products =
              bit_cast<I16>(_mm256_maddubs_epi16(bit_cast<__m256i>(codes[v]), values));
          I16& run = runs[t][v];
          run = index % kRun == 0 ? products : run + products;
          simd::pin(run);
          if ((index + 1) % kRun != 0) continue;
          const __m256i plane_weight = _mm256_set1_epi16(index < kQuads ? 1 : 16);
          sums[t][v] = (index < kRun ? simd::splat(step.start) : sums[t][v]) +
                       bit_cast<I32>(_mm256_madd_epi16(bit_cast<__m256i>(run), plane_weight));
          simd::pin(sums[t][v]);
        }
      }
    }
  }
};

#else

inline constexpr int kPanelVectors = 4;

// sdot multiplies signed bytes, so 8-bit codes have 128 taken off.
template <int Bits>
struct Dot {
  static constexpr int kClass = 7;
  static constexpr int kOperands = kQuads;
  static constexpr int kCodeBias = Bits == 8 ? 128 : 0;
  static constexpr int kPanelTokens = 4;

  static OPKILN_ALWAYS_INLINE U32 operand(const uint32_t* words, int index) {
    if (Bits % 4 != 0) return unpack_quad<Bits>(words, index);
    // Arm shifts single bytes, so whole nibbles take one instruction.
    const uint32_t* line = words + index % 4 * kTileRows;
    const auto low = simd::load_as<uint8x16_t>(line);
    if (Bits == 4) return vreinterpretq_u32_u8(index < 4 ? low & 15 : low >> 4);
    const auto high = simd::load_as<uint8x16_t>(line + 4 * kTileRows);
    const uint8x16_t codes = index < 4 ? vsliq_n_u8(low, high, 4) : vsriq_n_u8(high, low, 4);
    return vreinterpretq_u32_u8(codes) ^ (0x01010101U * kCodeBias);
  }

  template <int Tokens, int Vectors, class Operand>
  static OPKILN_ALWAYS_INLINE void multiply(const Operand& operand, const Int8Step* x,
                                            I32 (&sums)[Tokens][Vectors]) {
    OPKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      OPKILN_UNROLL
      for (int t = 0; t < Tokens; ++t) sums[t][v] = simd::splat(x[t * kChunkSteps].start);
      add_line<0>(operand, v, x, sums);
      add_line<1>(operand, v, x, sums);
      add_line<2>(operand, v, x, sums);
      add_line<3>(operand, v, x, sums);
    }
  }

  // The two quads of a line follow each other, so that it need not wait in a register.
  template <int Line, int Tokens, int Vectors, class Operand>
  static OPKILN_ALWAYS_INLINE void add_line(const Operand& operand, int v, const Int8Step* x,
                                            I32 (&sums)[Tokens][Vectors]) {
    OPKILN_UNROLL
    for (int first = 0; first < kQuads; first += 4) {
      const int8x16_t codes = vreinterpretq_s8_u32(operand(first + Line, v));
      OPKILN_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const auto values = simd::load_as<int8x16_t>(x[t * kChunkSteps].quads + first);
        sums[t][v] = vdotq_laneq_s32(sums[t][v], codes, values, Line);
      }
    }
  }
};

#endif

#if defined(__ARM_FEATURE_MATMUL_INT8)

// smmla multiplies two tokens by two rows, eight columns deep: twice the work of an sdot. The
// panel holds pairs of quads already zipped: rows 0 and 1 in an even operand, 2 and 3 in the next.
template <int Bits>
struct PanelDot : Dot<Bits> {
  static OPKILN_ALWAYS_INLINE U32 operand(const uint32_t* words, int index) {
    const U32 even = Dot<Bits>::operand(words, index & ~1);
    const U32 odd = Dot<Bits>::operand(words, index | 1);
    return index % 2 == 0 ? vzip1q_u32(even, odd) : vzip2q_u32(even, odd);
  }

  template <int Tokens, int Vectors, class Operand>
  static OPKILN_ALWAYS_INLINE void multiply(const Operand& operand, const Int8Step* x,
                                            I32 (&sums)[Tokens][Vectors]) {
    constexpr int kPairs = (Tokens + 1) / 2;
    int32x4_t blocks[kPairs][Vectors][2];
    OPKILN_UNROLL
    for (int index = 0; index < kQuads; ++index) {
      OPKILN_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        const Int8Step& first = x[2 * pair * kChunkSteps];
        const Int8Step& second = x[std::min(2 * pair + 1, Tokens - 1) * kChunkSteps];
        const int8x16_t values = vreinterpretq_s8_s32(vcombine_s32(
            vld1_s32(first.quads + (index & ~1)), vld1_s32(second.quads + (index & ~1))));
        OPKILN_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          int32x4_t& block = blocks[pair][v][index % 2];
          if (index < 2) block = vcombine_s32(vdup_n_s32(first.start), vdup_n_s32(second.start));
          block = vmmlaq_s32(block, values, vreinterpretq_s8_u32(operand(index, v)));
        }
      }
    }
    OPKILN_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      OPKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const int64x2_t low = vreinterpretq_s64_s32(blocks[t / 2][v][0]);
        const int64x2_t high = vreinterpretq_s64_s32(blocks[t / 2][v][1]);
        sums[t][v] =
            vreinterpretq_s32_s64(t % 2 == 0 ? vzip1q_s64(low, high) : vzip2q_s64(low, high));
      }
    }
  }
};

#else

template <int Bits>
using PanelDot = Dot<Bits>;

#endif

}  // namespace opkiln::quant::OPKILN_SIMD
