// The integer dot product of one step. Each instruction has a Dot<Bits> in a file beside this one.
//
// Dot::quad() unpacks one quad of one of a tile's kPlanes. A step's operands are Quads of them for
// each plane, in the order of quad_of(). multiply() takes those through operand(index, vector) and
// gives, for Vectors x Tokens sums, codes . activations, added to the step's start if Starts, as
// StepDots. Each sum takes kSumRegisters while it is made.
//
// Dot::Panel multiplies unpacked operands, and several widths share it. A panel holds operands as
// its arranged() gives them, and is multiplied by its kPanelTokens at a time.
#pragma once

#include <cstdint>

#include "kernels/cpu/in_order.h"
#include "opkiln/isa.h"
#include "quant/visit_bits.h"

#if defined(__x86_64__)
#include "quant/cpu/dot/maddubs.h"
#include "quant/cpu/dot/vnni.h"
#else
#include "quant/cpu/dot/neon.h"
#endif
#if defined(__ARM_FEATURE_MATMUL_INT8)
#include "quant/cpu/dot/i8mm.h"
#endif

namespace opkiln::quant::OPKILN_SIMD {

// Looks codes of 4 bits up in a table, and multiplies its bytes as codes of Width bits.
template <template <int> class Dot, int Width>
struct TableDot : Dot<Width> {
  static constexpr int kBits = 4;

  static OPKILN_ALWAYS_INLINE U32 quad(const uint32_t* words, int plane, int index,
                                       const LevelTable& table) {
    const U32 whole = Dot<Width>::kCodeBias != 0 ? table.signed_bytes : table.bytes;
    return simd::shuffle_bytes(Dot<Width>::kPlanes == 2 ? table.nibbles[plane] : whole,
                               Dot<4>::quad(words, 0, index, table));
  }
};

// An instruction's Dots, as a value.
template <template <int> class Dot>
struct DotFamily {
  template <int Bits>
  using Of = Dot<Bits>;

  // Calls `body` with the Dot for a table. Narrow bytes help only where wide ones take two planes.
  template <class Body>
  static auto visit_table(const LevelTable& table, const Body& body) {
    if constexpr (Dot<8>::kPlanes == 2) {
      if (table.is_narrow) return body(TableDot<Dot, 5>{});
    }
    return body(TableDot<Dot, 8>{});
  }
};

// Calls `body` with the DotFamily of the best instruction that `isa` has.
template <class Body>
auto visit_dot_family([[maybe_unused]] Isa isa, const Body& body) {
#if defined(__x86_64__)
  return isa == level_of(isa) ? body(DotFamily<MaddubsDot>{}) : body(DotFamily<VnniDot>{});
#elif defined(__ARM_FEATURE_MATMUL_INT8)
  return body(DotFamily<I8mmDot>{});
#else
  return body(DotFamily<NeonDot>{});
#endif
}

// The same, with its Dot for these weights.
template <class Body>
auto visit_dot(Isa isa, const TileMatrix& weights, const Body& body) {
  return visit_dot_family(isa, [&](auto family) {
    using Family = decltype(family);
    if (weights.has_table()) return Family::visit_table(weights.table, body);
    return visit_bits(weights.bits, [&](auto width) {
      return body(typename Family::template Of<decltype(width)::value>{});
    });
  });
}

// Operand `index` of a step that covers a whole tile.
template <class Dot>
OPKILN_ALWAYS_INLINE U32 operand_of(const uint32_t* words, int index, const LevelTable& table) {
  return Dot::quad(words, index / kQuads, Dot::quad_of(index % kQuads, kQuads), table);
}

// The same, for operands that between them prefetch a tile's worth of lines, at an even pace.
// upcoming(line) gives each one's address.
template <class Dot, class Upcoming>
OPKILN_ALWAYS_INLINE U32 streamed_operand(const uint32_t* tile, int index, int v,
                                          const LevelTable& table, const Upcoming& upcoming) {
  constexpr int kCount = Dot::kPlanes * kQuads;
  U32 operand = operand_of<Dot>(tile + v * kLanes, index, table);
  if (v == 0 && index * Dot::kBits % kCount < Dot::kBits) {
    cpu::OPKILN_SIMD::prefetch_after(operand, upcoming(index * Dot::kBits / kCount));
  }
  return operand;
}

}  // namespace opkiln::quant::OPKILN_SIMD
