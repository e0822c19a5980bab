// The parts of a product with a packed weight that linear and the experts share.
#pragma once

#include "quant/metal/packed_weight.metal.h"

namespace opkiln {

struct PartialSums {
  float4 sums[tiles::kVectorSimdgroups][4];
};

// A threadgroup takes one token and 16 rows. A lane loads four rows of a tile, a uint4 from each
// line, so a SIMD group reads eight whole tiles that are neighbours in memory. Scale, zero point
// and offset are applied once to a span's sum, which leaves a conversion and an fma for each code.
// The weight's row `first_row` gives the product's first output.
template <int Bits, bool HasLevels, class Io>
void multiply_row_tile(threadgroup PartialSums& partial, Io product, PackedWeight weight,
                       int first_row, uint2 group, uint threads, uint index) {
  const long token = group.x;
  const int output = group.y * kTileRows + index % 4 * 4;
  const int row = first_row + output;
  float4 sums = float4(0.0F);
  for (int tile = index / 4; tile < weight.column_tiles; tile += threads / 4) {
    device const uint* words = weight.words(row, tile);
    uint4 lines[Bits];
#pragma unroll
    for (int line = 0; line < Bits; ++line) {
      lines[line] = uint4(*reinterpret_cast<device const packed_uint4*>(words + line * kTileRows));
    }
    FourGroups groups = weight.groups(row, tile * kTileColumns);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int column = tile * kTileColumns + side * tiles::kSpan;
      if (column >= weight.columns) continue;
      if (side == 1 && weight.group_size == tiles::kSpan) groups = weight.groups(row, column);
      const Span inputs = product.span(token, column);
      float4 dots = float4(0.0F);
      float total = 0.0F;
#pragma unroll
      for (int i = 0; i < tiles::kSpan / 2; ++i) {
        const uint4 pair = code_pair<uint4>(&lines[0], Bits, i % 4, 2 * side + i / 4);
        const float even = inputs.fours[i / 2][i % 2 * 2];
        const float odd = inputs.fours[i / 2][i % 2 * 2 + 1];
        const uint4 low = pair & 0xffffU;
        const uint4 high = pair >> 16U;
        dots = fma(HasLevels ? weight.look_up(low) : float4(low), float4(even), dots);
        dots = fma(HasLevels ? weight.look_up(high) : float4(high), float4(odd), dots);
        total = total + even + odd;
      }
      sums += groups.scale * (dots - groups.zero * total) + groups.offset * total;
    }
  }

  for (ushort distance = 4; distance < tiles::kLanes; distance *= 2) {
    sums += simd_shuffle_xor(sums, distance);
  }
  if (index % tiles::kLanes < 4) partial.sums[index / tiles::kLanes][index % 4] = sums;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (index >= 4) return;
  for (uint other = 1; other < threads / tiles::kLanes; ++other) sums += partial.sums[other][index];
#pragma unroll
  for (int i = 0; i < 4; ++i) product.finish(token, output + i, sums[i]);
}

struct Extremes {
  float lows[tiles::kRowThreads / tiles::kLanes];
  float highs[tiles::kRowThreads / tiles::kLanes];
};

// Puts the inputs from `source` on in the order of the stored columns, from `first` on, and may
// round them as quant::token_rounding does.
inline void prepare_row(threadgroup Extremes& slots, Floats inputs, long source,
                        device float* prepared, long first, PackedWeight weight, int rounds,
                        uint index) {
  float low = 0.0F;
  float high = 0.0F;
  for (int column = index; column < weight.columns; column += tiles::kRowThreads) {
    const int feature = weight.feature(column);
    const float value = feature < 0 ? 0.0F : inputs[source + feature];
    prepared[first + column] = value;
    low = fmin(low, value);
    high = isnan(value) ? INFINITY : fmax(high, value);  // Either way the token becomes NaN.
  }
  if (rounds == 0) return;
  low = simd_min(share_results(simd_min(low), 0.0F, slots.lows, index));
  high = simd_max(share_results(simd_max(high), 0.0F, slots.highs, index));
  const float scale = fmax((high - low) / 255.0F, FLT_MIN);
  const float inverse = 1.0F / scale;
  const float zero = fmin(fmax(-128.0F - rint(low / scale), -128.0F), 127.0F);
  for (int column = index; column < weight.columns; column += tiles::kRowThreads) {
    const float level = rint(prepared[first + column] * inverse) + zero;
    prepared[first + column] = scale * (fmin(fmax(level, -128.0F), 127.0F) - zero);
  }
}

}  // namespace opkiln

// Instantiates a kernel for each width, named as in the host's vector_function().
#define OPKILN_WIDTH(function, bits, has_levels, name) \
  template                                             \
      [[host_name(name)]] kernel decltype(function<bits, has_levels>) function<bits, has_levels>;
#define OPKILN_EACH_WIDTH(function)            \
  OPKILN_WIDTH(function, 1, false, "vector_1") \
  OPKILN_WIDTH(function, 2, false, "vector_2") \
  OPKILN_WIDTH(function, 3, false, "vector_3") \
  OPKILN_WIDTH(function, 4, false, "vector_4") \
  OPKILN_WIDTH(function, 5, false, "vector_5") \
  OPKILN_WIDTH(function, 6, false, "vector_6") \
  OPKILN_WIDTH(function, 7, false, "vector_7") \
  OPKILN_WIDTH(function, 8, false, "vector_8") \
  OPKILN_WIDTH(function, 4, true, "vector_levels")
