// The integer dot product of one step. Each instruction set has a file beside this one.
//
// Dot<Bits>::quad() unpacks one quad of one of a tile's kPlanes. A step's operands are Quads of
// them for each plane, in the order of quad_of(). multiply() takes those through
// operand(index, vector) and gives, for Vectors x Tokens sums, codes . activations, added to the
// step's start if Starts. A panel is kPanelVectors wide, holds operands as PanelDot<Bits> arranges
// them, and is multiplied by kPanelTokens at a time. Widths of one kClass share its kernel.
#pragma once

#include <cstdint>

#include "kernels/cpu/in_order.h"

#if defined(__AVX512VNNI__)
#include "quant/cpu/dot/avx512.h"
#elif defined(__AVX2__)
#include "quant/cpu/dot/avx2.h"
#elif defined(__ARM_FEATURE_MATMUL_INT8)
#include "quant/cpu/dot/i8mm.h"
#else
#include "quant/cpu/dot/neon.h"
#endif

namespace opkiln::quant::OPKILN_SIMD {

#if !defined(__ARM_FEATURE_MATMUL_INT8)
template <int Bits>
struct PanelDot : Dot<Bits> {
  static OPKILN_ALWAYS_INLINE U32 arranged(const U32* operands, int index) {
    return operands[index];
  }
};
#endif

// Operand `index` of a step that covers a whole tile.
template <int Bits>
OPKILN_ALWAYS_INLINE U32 operand_of(const uint32_t* words, int index) {
  return Dot<Bits>::quad(words, index / kQuads, Dot<Bits>::quad_of(index % kQuads, kQuads));
}

// The same, for operands that between them prefetch a tile's worth of lines, at an even pace.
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

}  // namespace opkiln::quant::OPKILN_SIMD
