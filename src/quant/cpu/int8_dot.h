// The integer dot product of one step, which is all that differs between instruction sets.
//
// Dot<Bits>::quad() unpacks one quad of one of a tile's kPlanes. A step's operands are Quads of
// them for each plane, in the order of quad_of(). multiply() takes those through
// operand(index, vector) and gives, for Vectors x Tokens sums, codes . activations, added to the
// step's start if Starts. A panel is kPanelVectors wide, holds operands as PanelDot<Bits> arranges
// them, and is multiplied by kPanelTokens at a time. Widths of one kClass share its kernel.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cpu/in_order.h"
#include "quant/cpu/int8_steps.h"
#include "quant/cpu/unpack.h"

namespace opkiln::quant::OPKILN_SIMD {

template <bool Starts>
OPKILN_ALWAYS_INLINE int32_t start_of(const Int8Step& step) {
  return Starts ? step.start : 0;
}

#if defined(__AVX512VNNI__)

inline constexpr int kPanelVectors = 3;

// As an intrinsic, GCC 12 copies the sum to another register and back around each use.
OPKILN_ALWAYS_INLINE I32 add_dots(I32 sum, U32 codes, const int32_t& quad) {
  asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(codes), "m"(quad));
  return sum;
}

template <int Bits>
struct Dot {
  static constexpr int kClass = 8;
  static constexpr int kPlanes = 1;
  static constexpr int kCodeBias = 0;
  // 12 integer and 12 float sums stay in registers.
  static constexpr int kPanelTokens = 4;

  static constexpr int quad_of(int index, int /*quads*/) { return index; }

  static OPKILN_ALWAYS_INLINE U32 quad(const uint32_t* words, int /*plane*/, int index) {
    return unpack_quad<Bits>(words, index);
  }

  template <int Quads, bool Starts, int Tokens, int Vectors, class Operand>
  static OPKILN_ALWAYS_INLINE void multiply(const Operand& operand, const Int8Step* x,
                                            I32 (&sums)[Tokens][Vectors]) {
    // A lone sum would wait on itself eight times over, so it is made in two halves.
    constexpr bool kHalves = Tokens * Vectors == 1;
    I32 first_half = {};
    OPKILN_UNROLL
    for (int quad = 0; quad < Quads; ++quad) {
      if (kHalves && quad == Quads / 2) std::swap(first_half, sums[0][0]);
      U32 codes[Vectors];
      OPKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) codes[v] = operand(quad, v);
      OPKILN_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const Int8Step& step = x[t * kChunkSteps];
        const I32 values = simd::splat(step.quads[quad]);
        OPKILN_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          if (quad == 0) sums[t][v] = simd::splat(start_of<Starts>(step));
          if constexpr (Vectors == 1) {
            sums[t][v] = add_dots(sums[t][v], codes[v], step.quads[quad]);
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
  static constexpr int kPlanes = Bits == 8 ? 2 : 1;
  static constexpr int kCodeBias = 0;
  static constexpr int kRun = Bits == 8 ? 8 : 128 >> kClass;
  // Where a step has several runs, its int32 sums need registers too.
  static constexpr int kPanelTokens = kClass == 5 || kClass == 6 ? 3 : 4;

  using I16 = int16_t __attribute__((vector_size(32)));

  // The two quads of a line follow each other, so that it need not wait in a register.
  static constexpr int quad_of(int index, int quads) {
    return quads < kQuads ? index : index / 2 + index % 2 * 4;
  }

  static OPKILN_ALWAYS_INLINE U32 quad(const uint32_t* words, int plane, int index) {
    return unpack_quad<Bits / kPlanes>(words + plane * 4 * kTileRows, index);
  }

  template <int Quads, bool Starts, int Tokens, int Vectors, class Operand>
  static OPKILN_ALWAYS_INLINE void multiply(const Operand& operand, const Int8Step* x,
                                            I32 (&sums)[Tokens][Vectors]) {
    constexpr int kLength = std::min(kRun, Quads);
    I16 runs[Tokens][Vectors] = {};
    OPKILN_UNROLL
    for (int index = 0; index < kPlanes * Quads; ++index) {
      // Or the compiler keeps the first plane's broadcasts for the second, on the stack.
      if (Tokens > 1 && index == Quads) asm("" : "+r"(x));
      U32 codes[Vectors];
      OPKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) codes[v] = operand(index, v);
      OPKILN_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const Int8Step& step = x[t * kChunkSteps];
        const __m256i values = _mm256_set1_epi32(step.quads[quad_of(index % Quads, Quads)]);
        OPKILN_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const auto products =
              bit_cast<I16>(_mm256_maddubs_epi16(bit_cast<__m256i>(codes[v]), values));
          I16& run = runs[t][v];
          run = index % kLength == 0 ? products : run + products;
          simd::pin(run);
          if ((index + 1) % kLength != 0) continue;
          const __m256i plane_weight = _mm256_set1_epi16(index < Quads ? 1 : 16);
          sums[t][v] = (index < kLength ? simd::splat(start_of<Starts>(step)) : sums[t][v]) +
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
  static constexpr int kPlanes = 1;
  static constexpr int kCodeBias = Bits == 8 ? 128 : 0;
  static constexpr int kPanelTokens = 4;

  static constexpr int quad_of(int index, int /*quads*/) { return index; }

  static OPKILN_ALWAYS_INLINE U32 quad(const uint32_t* words, int /*plane*/, int index) {
    if constexpr (Bits == 3 || Bits == 4) {
      // Arm shifts single bytes, so the high nibbles need no mask.
      const uint8x16_t line = vreinterpretq_u8_u32(nibble_line<Bits>(words, index % 4));
      return vreinterpretq_u32_u8(index < 4 ? line & 15 : line >> 4);
    } else {
      return unpack_quad<Bits>(words, index) ^ (0x01010101U * kCodeBias);
    }
  }

  template <int Quads, bool Starts, int Tokens, int Vectors, class Operand>
  static OPKILN_ALWAYS_INLINE void multiply(const Operand& operand, const Int8Step* x,
                                            I32 (&sums)[Tokens][Vectors]) {
    OPKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      OPKILN_UNROLL
      for (int t = 0; t < Tokens; ++t)
        sums[t][v] = simd::splat(start_of<Starts>(x[t * kChunkSteps]));
      add_line<Quads, 0>(operand, v, x, sums);
      add_line<Quads, 1>(operand, v, x, sums);
      add_line<Quads, 2>(operand, v, x, sums);
      add_line<Quads, 3>(operand, v, x, sums);
    }
  }

  // The two quads of a line follow each other, so that it need not wait in a register.
  template <int Quads, int Line, int Tokens, int Vectors, class Operand>
  static OPKILN_ALWAYS_INLINE void add_line(const Operand& operand, int v, const Int8Step* x,
                                            I32 (&sums)[Tokens][Vectors]) {
    OPKILN_UNROLL
    for (int first = 0; first < Quads; first += 4) {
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

// Operand `index` of a step that covers a whole tile.
template <int Bits>
OPKILN_ALWAYS_INLINE U32 operand_of(const uint32_t* words, int index) {
  return Dot<Bits>::quad(words, index / kQuads, Dot<Bits>::quad_of(index % kQuads, kQuads));
}

// The same, for operands that between them ask for a tile's worth of lines, at an even pace.
// upcoming(line) gives each one's address.
template <int Bits, class Upcoming>
OPKILN_ALWAYS_INLINE U32 streamed_operand(const uint32_t* tile, int index, int v,
                                          const Upcoming& upcoming) {
  constexpr int kCount = Dot<Bits>::kPlanes * kQuads;
  U32 operand = operand_of<Bits>(tile + v * kLanes, index);
  if (v == 0 && index * Bits % kCount < Bits) {
    cpu::OPKILN_SIMD::prefetch_after(operand, upcoming(index * Bits / kCount));
  }
  return operand;
}

#if defined(__ARM_FEATURE_MATMUL_INT8)

// smmla multiplies two tokens by two rows, eight columns deep: twice the work of an sdot. The
// panel holds pairs of quads already zipped: rows 0 and 1 in an even operand, 2 and 3 in the next.
template <int Bits>
struct PanelDot : Dot<Bits> {
  static OPKILN_ALWAYS_INLINE U32 arranged(const U32* operands, int index) {
    const U32 even = operands[index & ~1];
    const U32 odd = operands[index | 1];
    return index % 2 == 0 ? vzip1q_u32(even, odd) : vzip2q_u32(even, odd);
  }

  template <int Quads, bool Starts, int Tokens, int Vectors, class Operand>
  static OPKILN_ALWAYS_INLINE void multiply(const Operand& operand, const Int8Step* x,
                                            I32 (&sums)[Tokens][Vectors]) {
    constexpr int kPairs = (Tokens + 1) / 2;
    int32x4_t blocks[kPairs][Vectors][2];
    OPKILN_UNROLL
    for (int index = 0; index < Quads; ++index) {
      OPKILN_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        const Int8Step& first = x[2 * pair * kChunkSteps];
        const Int8Step& second = x[std::min(2 * pair + 1, Tokens - 1) * kChunkSteps];
        const int8x16_t values = vreinterpretq_s8_s32(vcombine_s32(
            vld1_s32(first.quads + (index & ~1)), vld1_s32(second.quads + (index & ~1))));
        OPKILN_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          int32x4_t& block = blocks[pair][v][index % 2];
          if (index < 2)
            block = vcombine_s32(vdup_n_s32(start_of<Starts>(first)),
                                 vdup_n_s32(start_of<Starts>(second)));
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
struct PanelDot : Dot<Bits> {
  static OPKILN_ALWAYS_INLINE U32 arranged(const U32* operands, int index) {
    return operands[index];
  }
};

#endif

}  // namespace opkiln::quant::OPKILN_SIMD
