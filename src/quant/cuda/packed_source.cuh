// The packed layout as a Source for decode.cuh.
#pragma once

#include "quant/cuda/codes.cuh"
#include "quant/visit_bits.h"

namespace opkiln::quant::gpu {

__device__ inline uint32_t shift_right(uint32_t word, int bits) {
  return bits >= 0 ? word >> bits : word << -bits;
}

template <int Bits, bool Symmetric, bool Levels = false>
struct PackedSource {
  struct Codes {
    uint2 lines[Bits];
  };

  static constexpr bool kIsSymmetric = Symmetric;
  static constexpr bool kHasLevels = Levels;
  static constexpr bool kIsLight = Bits <= 4 && (Symmetric || !Levels);
  static constexpr bool kPairsAreApart = false;

  PackedWeight weight;
  GroupForm form;
  int row_tiles;
  int column_tiles;

  explicit PackedSource(const PackedWeight& packed)
      : weight(packed),
        form(packed),
        row_tiles(static_cast<int>(ceil_div(packed.rows, kTileRows))),
        column_tiles(packed.column_tiles) {}

  __device__ PackedSource with_form(const GroupForm& known) const {
    PackedSource copy = *this;
    copy.form = known;
    return copy;
  }

  __device__ const uint2* tile(int row_tile, int column_tile) const {
    return reinterpret_cast<const uint2*>(weight.codes) +
           (int64_t{row_tile} * column_tiles + column_tile) * (Bits * kRowPairs);
  }

  // A warp's four tiles start in the same banks of L1. Lookups need the time that this costs, so
  // with levels every other lane loads each two lines in reverse.
  __device__ static bool is_reversed() { return Levels && threadIdx.x % 2 != 0; }

  __device__ Codes load(int row_tile, int column_tile, int g) const {
    Codes codes;
    const uint2* words = tile(row_tile, column_tile) + g;
#pragma unroll
    for (int line = 0; line < Bits; ++line) {
      const int shift = is_reversed() ? (line % 2 == 0 ? kRowPairs : -kRowPairs) : 0;
      codes.lines[line] = load_once(words + shift + line * kRowPairs);
    }
    return codes;
  }

  // Bits Low to Low + 3 of pair j of each eight columns, amid others.
  template <int Low>
  __device__ static uint32_t nibbles(const Codes& codes, int row, int j) {
    const auto word = [&](int line) {
      return row == 0 ? codes.lines[line].x : codes.lines[line].y;
    };
    const BitPosition at = locate(Bits, Low, 2 * j);
    const uint32_t plane = word(at.line) >> at.bit;
    if constexpr (Bits - Low != 3) {
      return plane;
    } else {
      return select_bits(0x33333333U, plane, shift_right(word(Low + 2), j - 2));
    }
  }

  __device__ static constexpr int place(int s, int /*j*/) {
    return Levels ? s % 2 * 2 + s / 2 : (Bits <= 4 ? s % 2 : 0);
  }

  template <class T>
  __device__ static uint32_t pair(const Codes& codes, int row, int s, int j) {
    const uint32_t low = nibbles<0>(codes, row, j);
    if constexpr (Levels) {
      return is_reversed() ? nibbles<0>(codes, row, j ^ 1) : low;
    } else if constexpr (Bits <= 4) {
      return nibble_pair<T, Bits>(low, s);
    } else {
      constexpr uint32_t kHighBits = ((1U << (Bits - 4)) - 1) * 0x11111111U;
      return byte_pair<T>(low, nibbles<4>(codes, row, j) & kHighBits, s);
    }
  }

  __device__ GroupArrays arrays() const {
    return {weight.scales, weight.offsets, weight.zeros, weight.super_scales};
  }

  __device__ int64_t pair_index(int row_tile, int step, int g) const {
    return (int64_t{row_tile} * weight.groups + form.group_of(step)) * kRowPairs + g;
  }

  __device__ PlainGroups plain_groups(int row_tile, int step, int g) const {
    return load_plain_groups<Symmetric>(form, arrays(), pair_index(row_tile, step, g));
  }

  __device__ ExactGroups exact_groups(int row_tile, int step, int g) const {
    const int64_t super =
        int64_t{row_tile} * weight.super_groups + step / (kSuperGroupSize / kStepColumns);
    return read_groups(form, arrays(), pair_index(row_tile, step, g),
                       super * weight.super_factors() * kRowPairs + g);
  }

  __device__ void prefetch_start(int row_tile, int tiles, int lane) const {
    if (lane != 0) return;
    prefetch(tile(row_tile, 0), tiles * Bits * kTileRows * sizeof(uint32_t));
    constexpr int kMostUnits = 1024;
    const auto fetch = [&](const void* data, int units, DType dtype) {
      const int unit = kTileRows * static_cast<int>(size_of(dtype));
      if (data == nullptr) return;
      prefetch(static_cast<const char*>(data) + int64_t{row_tile} * units * unit,
               min(units, kMostUnits) * unit);
    };
    fetch(weight.scales, weight.groups, weight.scale_dtype);
    fetch(weight.offsets, weight.groups, weight.offset_dtype);
    fetch(weight.zeros, weight.groups, DType::kUInt8);
    fetch(weight.super_scales, weight.super_groups * weight.super_factors(), weight.super_dtype);
  }
};

// Calls `body` with the weight's Source, for activations of `dtype`. Float32 never gets one that
// kIsSymmetric.
template <class Body>
decltype(auto) visit_source(const PackedWeight& weight, DType dtype, const Body& body) {
  const bool is_symmetric = GroupForm(weight).is_symmetric && dtype != DType::kFloat32;
  if (weight.levels != nullptr) {
    return is_symmetric ? body(PackedSource<4, true, true>(weight))
                        : body(PackedSource<4, false, true>(weight));
  }
  return visit_bits(weight.bits, [&](auto bits) {
    constexpr int kBits = decltype(bits)::value;
    // Wider codes leave the time for any form.
    if constexpr (kBits >= 2 && kBits <= 4) {
      if (is_symmetric) return body(PackedSource<kBits, true>(weight));
    }
    return body(PackedSource<kBits, false>(weight));
  });
}

}  // namespace opkiln::quant::gpu
