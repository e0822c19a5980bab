// Float activations, and the codes that each of them meets.
#pragma once

#include <cstdint>

#include "kernels/cpu/nibbles.h"
#include "quant/cpu/streaming.h"
#include "quant/visit_bits.h"

namespace opkiln::quant::OPKILN_SIMD {

template <int Bits, bool NibblesInOrder>
struct Format {
  static constexpr int kBits = Bits;
  // AVX-512 has a cheaper way still, in unpack_float.
  static constexpr bool kInPlace = Bits == 4 && kLanes < 16;
  static constexpr bool kGivesLevels = false;

  static constexpr int column(int quad, int byte) {
    const int line = quad % 4;
    const int nibble = 2 * byte + quad / 4;
    return NibblesInOrder ? 8 * line + nibble : column_of(line, nibble);
  }

  static OPKILN_ALWAYS_INLINE F32 codes_of(const uint32_t* words, int column,
                                           const LevelTable& /*table*/) {
    const int line = NibblesInOrder ? column / 8 : column % 8 / 2;
    const int nibble = NibblesInOrder ? column % 8 : column / 8 + 4 * (column % 2);
    return unpack_float<Bits>(words, line + nibble % 2 * 4, nibble / 2);
  }

  // A tile's codes in the order that is cheapest to unpack: where each lies, and its vector.
  static constexpr int column_at(int index) { return column(quad_at(index), byte_at(index)); }
  static OPKILN_ALWAYS_INLINE F32 codes_at(const uint32_t* words, int index,
                                           const LevelTable& /*table*/) {
    if constexpr (kInPlace) {
      return cpu::OPKILN_SIMD::scaled_nibble(simd::load(words + index / 8 * kTileRows), index % 8);
    } else {
      return unpack_float<Bits>(words, quad_at(index), byte_at(index));
    }
  }

 private:
  static constexpr int quad_at(int index) { return index / 8 + index % 2 * 4; }
  static constexpr int byte_at(int index) { return index % 8 / 2; }
};

// Gives a table's levels, or else its bytes, which cost less where they are exact.
template <bool GivesLevels>
struct TableFormat {
  static constexpr int kBits = 4;
  static constexpr bool kInPlace = false;
  static constexpr bool kGivesLevels = GivesLevels;

  static constexpr int column(int quad, int byte) { return Format<4, false>::column(quad, byte); }

  static OPKILN_ALWAYS_INLINE F32 codes_of(const uint32_t* words, int column,
                                           const LevelTable& table) {
    const BitPosition at = locate(4, 0, column);
    return look_up(words, at.line + at.bit % 8, at.bit / 8, table);
  }

  // A quad's four codes follow each other, since they share a lookup.
  static constexpr int column_at(int index) { return column(quad_at(index), index % 4); }
  static OPKILN_ALWAYS_INLINE F32 codes_at(const uint32_t* words, int index,
                                           const LevelTable& table) {
    return look_up(words, quad_at(index), index % 4, table);
  }

 private:
  static constexpr int quad_at(int index) { return index / 8 + (index & 4); }

  static OPKILN_ALWAYS_INLINE F32 look_up(const uint32_t* words, int quad, int byte,
                                          const LevelTable& table) {
    if (GivesLevels) return table.level(words, quad, byte);
    const U32 bytes = simd::shuffle_bytes(table.bytes, unpack_quad<4>(words, quad));
    return simd::to_float(byte_of(bytes, byte));
  }
};

// Whether the streaming kernels multiply a table's bytes. AVX-512 looks up a float as cheaply.
inline bool streams_bytes(const TileMatrix& weights) {
  return kLanes < 16 && weights.table.is_exact;
}

template <class Body>
auto visit_format(const TileMatrix& weights, const Body& body) {
  if (weights.has_table()) return body(TableFormat<true>{});
  if (weights.nibbles_in_order) return body(Format<4, true>{});
  return visit_bits(weights.bits, [&](auto bits) { return body(Format<bits(), false>{}); });
}

template <class Body>
auto visit_streamed_format(const TileMatrix& weights, const Body& body) {
  return streams_bytes(weights) ? body(TableFormat<kLanes == 16>{}) : visit_format(weights, body);
}

struct FloatStep {
  float values[kTileColumns];
  static constexpr float scale = 1;  // NOLINT(readability-identifier-naming): as in Int8Step.
  float start;                       // -zero_point * sum, so that the codes need no subtraction.
  float sum;
};

void prepare_token(const FloatRows& x, int64_t token, const TileMatrix& weights,
                   const StepGrid<FloatStep>& grid);

}  // namespace opkiln::quant::OPKILN_SIMD
