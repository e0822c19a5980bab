// opkiln/packed_layout.h and opkiln/packed_weight.h, as a shader reads them.
#pragma once

#include "kernels/metal/matmul.metal.h"
#include "opkiln/macros.h"

// What the host's with_metal_arguments binds, and the PackedWeight that it stands for.
#define OPKILN_PACKED_WEIGHT_PARAMETERS                                                          \
  device const uint *codes, device const void *scales, device const void *offsets,               \
      device const void *super_scales, device const uchar *zeros, device const int *permutation, \
      device const float *levels, constant ulong &weight_dtypes, constant int2 &weight_shape,    \
      constant int2 &bits_and_group, constant int &zero_point
#define OPKILN_PACKED_WEIGHT                                                             \
  opkiln::PackedWeight(codes, scales, offsets, super_scales, zeros, permutation, levels, \
                       weight_dtypes, weight_shape, bits_and_group, zero_point)

namespace opkiln {

enum : int { kTileRows = 16, kTileColumns = 32, kSuperGroupSize = 256 };

template <class Word, class Lines>
OPKILN_ALWAYS_INLINE Word plane_pair(Lines lines, int low, int width, int j, int p) {
  const uint mask = ((1U << width) - 1) * 0x10001U;
  return ((lines[low + j * width / 4] >> uint(4 * p + j * width % 4)) & mask) << uint(low);
}

// The codes of a tile's columns 8p + 2j and 8p + 2j + 1, in the low and high half of a word.
// A Word is a uint for one row, or a uint4 for four.
template <class Word, class Lines>
OPKILN_ALWAYS_INLINE Word code_pair(Lines lines, int bits, int j, int p) {
  Word pair = Word(0U);
  if (bits >= 4) pair |= plane_pair<Word>(lines, 0, 4, j, p);
  if (bits == 8) pair |= plane_pair<Word>(lines, 4, 4, j, p);
  if ((bits & 2) != 0) pair |= plane_pair<Word>(lines, bits & 4, 2, j, p);
  if ((bits & 1) != 0) pair |= plane_pair<Word>(lines, bits & 6, 1, j, p);
  return pair;
}

// One row's words of a tile, left in memory.
struct RowLines {
  device const uint* first;

  uint operator[](int line) const { return first[line * kTileRows]; }
};

// One group of each of four rows.
struct FourGroups {
  float4 scale;
  float4 offset;
  float4 zero;
};

struct PackedWeight {
  device const uint* codes;
  Floats scales;
  Floats offsets;
  Floats super_scales;
  device const uchar* zeros;
  device const int* permutation;
  device const float* levels;
  bool has_zeros;
  bool has_permutation;
  bool has_levels;
  int rows;
  int columns;
  int bits;
  int group_size;
  int zero_point;
  int column_tiles;
  int row_groups;

  PackedWeight(device const uint* codes, device const void* scales, device const void* offsets,
               device const void* super_scales, device const uchar* zeros,
               device const int* permutation, device const float* levels, ulong dtypes, int2 shape,
               int2 format, int zero_point)
      : codes(codes),
        scales{scales, dtype_at(dtypes, 0)},
        offsets{offsets, dtype_at(dtypes, 1)},
        super_scales{super_scales, dtype_at(dtypes, 2)},
        zeros(zeros),
        permutation(permutation),
        levels(levels),
        has_zeros(dtype_at(dtypes, 3) != DType::kOther),
        has_permutation(dtype_at(dtypes, 4) != DType::kOther),
        has_levels(dtype_at(dtypes, 5) != DType::kOther),
        rows(shape.x),
        columns(shape.y),
        bits(format.x),
        group_size(format.y),
        zero_point(zero_point),
        column_tiles((shape.y + kTileColumns - 1) / kTileColumns),
        row_groups((shape.y - 1 + format.y) / format.y) {}

  // The row's word in the first line of a tile.
  device const uint* words(int row, int column_tile) const {
    const long tile = static_cast<long>(row / kTileRows) * column_tiles + column_tile;
    return codes + tile * bits * kTileRows + row % kTileRows;
  }

  // -1 for an entry out of range, which the host can't check without waiting for the GPU.
  int feature(int column) const {
    const int place = has_permutation ? permutation[column] : column;
    return place >= 0 && place < columns ? place : -1;
  }

  float4 look_up(uint4 four) const {
    return float4(levels[four[0]], levels[four[1]], levels[four[2]], levels[four[3]]);
  }

  // `factor` is 0 for the scales and 1 for the offsets.
  float4 four_steps(Floats steps, int factor, long at, int row, int column) const {
    if (!super_scales.exists()) return steps.four(at);
    const int row_supers = (columns + kSuperGroupSize - 1) / kSuperGroupSize;
    const long super = static_cast<long>(row / kTileRows) * row_supers + column / kSuperGroupSize;
    const long line = offsets.exists() ? 2 * super + factor : super;
    const float4 factors = super_scales.four(line * kTileRows + row % kTileRows);
    if (steps.dtype == DType::kFloat16) return steps.four(at) * factors;
    const char4 small = char4(static_cast<device const packed_char4*>(steps.data)[at / 4]);
    return float4(small) * factors;
  }

  // `row` is a multiple of 4.
  FourGroups groups(int row, int column) const {
    const long line = static_cast<long>(row / kTileRows) * row_groups + column / group_size;
    const long at = line * kTileRows + row % kTileRows;
    FourGroups result = {four_steps(scales, 0, at, row, column), float4(0.0F),
                         float4(float(zero_point))};
    if (offsets.exists()) result.offset = four_steps(offsets, 1, at, row, column);
    if (has_zeros) {
      result.zero = float4(uchar4(*reinterpret_cast<device const packed_uchar4*>(zeros + at)));
    }
    return result;
  }

  // Each value is rounded once, as on every device.
  Span span(int row, int column) const {
    const FourGroups four = groups(row - row % 4, column);
    const RowLines lines = {words(row, column / kTileColumns)};
    Span result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int p = column % kTileColumns / 8 + i / 2;
      const uint first = code_pair<uint>(lines, bits, i % 2 * 2, p);
      const uint second = code_pair<uint>(lines, bits, i % 2 * 2 + 1, p);
      const uint4 read = uint4(first & 0xffffU, first >> 16, second & 0xffffU, second >> 16);
      const float4 centred = has_levels ? look_up(read) : float4(read) - four.zero[row % 4];
      result.fours[i] = fma(float4(four.scale[row % 4]), centred, float4(four.offset[row % 4]));
    }
    return result;
  }
};

}  // namespace opkiln
