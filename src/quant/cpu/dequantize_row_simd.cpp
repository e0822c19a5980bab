#include "quant/cpu/dequantize_row.h"

#include <algorithm>

#include "quant/cpu/unpack.h"
#include "quant/visit_bits.h"

namespace opkiln::quant::OPKILN_SIMD {
namespace {

// The codes of columns `first` to `first + kLanes` of one row: locate(), with a column in each
// lane.
template <int Bits>
OPKILN_ALWAYS_INLINE I32 unpack_columns(const uint32_t* words, int first) {
  const auto k = bit_cast<U32>(simd::lane_numbers() + first);
  const U32 j = k % 8 / 2;
  const U32 p = k / 8 + 4 * (k % 2);
  U32 codes = {};
  OPKILN_UNROLL
  for (int plane = 0; plane < kMaxPlanes; ++plane) {
    const int low = plane_start(Bits, plane);
    if (low == Bits) continue;
    const auto width = static_cast<uint32_t>(plane_width(Bits, low));
    U32 lines = simd::splat(words[low * kTileRows]);
    OPKILN_UNROLL
    for (uint32_t line = 1; line < width; ++line) {
      lines = j * width / 4 == line ? simd::splat(words[(low + line) * kTileRows]) : lines;
    }
    codes |= ((lines >> (4 * p + j * width % 4)) & ((1U << width) - 1)) << low;
  }
  return bit_cast<I32>(codes);
}

OPKILN_ALWAYS_INLINE F32 look_up(const float* levels, I32 codes) {
  F32 values = {};
  OPKILN_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = levels[codes[lane]];
  return values;
}

template <int Bits>
void dequantize_tiles(const PackedWeight& weight, int64_t row, int64_t first_tile, int64_t tiles,
                      float* values) {
  const uint32_t* words = weight.tile(row / kTileRows, first_tile) + row % kTileRows;
  int64_t column = first_tile * kTileColumns;
  int64_t next_group = column / weight.group_size;
  int64_t group_end = 0;
  Group group{};
  for (int64_t tile = 0; tile < tiles; ++tile, words += Bits * kTileRows) {
    OPKILN_UNROLL
    for (int k = 0; k < kTileColumns; k += kLanes, column += kLanes, values += kLanes) {
      if (k % 16 == 0 && column >= group_end) {
        group = weight.group(row, std::min<int64_t>(next_group, weight.groups - 1));
        group_end = ++next_group * weight.group_size;
      }
      const I32 codes = unpack_columns<Bits>(words, k);
      const F32 centred = Bits == 4 && weight.levels != nullptr
                              ? look_up(weight.levels, codes)
                              : simd::to_float(codes - group.zero);
      simd::store(values, simd::fma(simd::splat(group.scale), centred, simd::splat(group.offset)));
    }
  }
}

}  // namespace

void dequantize_row(const PackedWeight& weight, int64_t row, int64_t first_tile, int64_t tiles,
                    float* values) {
  visit_bits(weight.bits,
             [&](auto bits) { dequantize_tiles<bits()>(weight, row, first_tile, tiles, values); });
}

}  // namespace opkiln::quant::OPKILN_SIMD
