#include "quant/metal/packed_weight.metal.h"

using namespace opkiln;

// A threadgroup takes one token and 16 rows. A lane loads four rows of a tile, a uint4 from each
// line, so a SIMD group reads eight whole tiles that are neighbours in memory. Scale, zero point
// and offset are applied once to a span's sum, which leaves a conversion and an fma for each code.
template <int Bits, bool HasLevels>
kernel void linear_vector(OPKILN_PRODUCT_PARAMETERS, OPKILN_PACKED_WEIGHT_PARAMETERS,
                          uint2 group [[threadgroup_position_in_grid]],
                          uint2 threads [[threads_per_threadgroup]],
                          uint index [[thread_index_in_threadgroup]]) {
  threadgroup float4 partial[tiles::kVectorSimdgroups][4];
  const Product product = OPKILN_PRODUCT;
  const PackedWeight weight = OPKILN_PACKED_WEIGHT;
  const int row = group.y * kTileRows + index % 4 * 4;
  float4 sums = float4(0.0F);
  for (int tile = index / 4; tile < weight.column_tiles; tile += threads.x / 4) {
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
      const Span inputs = product.span(group.x, column);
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
  if (index % tiles::kLanes < 4) partial[index / tiles::kLanes][index % 4] = sums;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (index >= 4) return;
  for (uint other = 1; other < threads.x / tiles::kLanes; ++other) sums += partial[other][index];
#pragma unroll
  for (int i = 0; i < 4; ++i) product.finish(group.x, row + i, sums[i]);
}

#define OPKILN_WIDTH(bits, has_levels, name) \
  template [[host_name(                      \
      name)]] kernel decltype(linear_vector<bits, has_levels>) linear_vector<bits, has_levels>;

OPKILN_WIDTH(1, false, "linear_vector_1")
OPKILN_WIDTH(2, false, "linear_vector_2")
OPKILN_WIDTH(3, false, "linear_vector_3")
OPKILN_WIDTH(4, false, "linear_vector_4")
OPKILN_WIDTH(5, false, "linear_vector_5")
OPKILN_WIDTH(6, false, "linear_vector_6")
OPKILN_WIDTH(7, false, "linear_vector_7")
OPKILN_WIDTH(8, false, "linear_vector_8")
OPKILN_WIDTH(4, true, "linear_vector_levels")

kernel void linear_matrix(OPKILN_PRODUCT_PARAMETERS, OPKILN_PACKED_WEIGHT_PARAMETERS,
                          uint2 group [[threadgroup_position_in_grid]],
                          uint index [[thread_index_in_threadgroup]]) {
  threadgroup Panels panels;
  multiply_matrix<false>(panels, OPKILN_PRODUCT, OPKILN_PACKED_WEIGHT, group, index);
}

kernel void linear_backward(OPKILN_PRODUCT_PARAMETERS, OPKILN_PACKED_WEIGHT_PARAMETERS,
                            uint2 group [[threadgroup_position_in_grid]],
                            uint index [[thread_index_in_threadgroup]]) {
  threadgroup Panels panels;
  multiply_matrix<true>(panels, OPKILN_PRODUCT, OPKILN_PACKED_WEIGHT, group, index);
}

// Puts a token's inputs in the order of the stored columns, and may round them as
// quant::token_rounding does.
kernel void prepare_token(device const void* x, device float* prepared, constant ulong& dtypes,
                          constant int& rounds, OPKILN_PACKED_WEIGHT_PARAMETERS,
                          uint token [[threadgroup_position_in_grid]],
                          uint index [[thread_index_in_threadgroup]]) {
  threadgroup float slots[2][tiles::kRowThreads / tiles::kLanes];
  const PackedWeight weight = OPKILN_PACKED_WEIGHT;
  const Floats inputs = {x, dtype_at(dtypes, 0)};
  const long first = static_cast<long>(token) * weight.columns;
  float low = 0.0F;
  float high = 0.0F;
  for (int column = index; column < weight.columns; column += tiles::kRowThreads) {
    const int feature = weight.feature(column);
    const float value = feature < 0 ? 0.0F : inputs[first + feature];
    prepared[first + column] = value;
    low = fmin(low, value);
    high = isnan(value) ? INFINITY : fmax(high, value);  // Either way the token becomes NaN.
  }
  if (rounds == 0) return;
  low = simd_min(share_results(simd_min(low), 0.0F, slots[0], index));
  high = simd_max(share_results(simd_max(high), 0.0F, slots[1], index));
  const float scale = fmax((high - low) / 255.0F, FLT_MIN);
  const float inverse = 1.0F / scale;
  const float zero = fmin(fmax(-128.0F - rint(low / scale), -128.0F), 127.0F);
  for (int column = index; column < weight.columns; column += tiles::kRowThreads) {
    const float level = rint(prepared[first + column] * inverse) + zero;
    prepared[first + column] = scale * (fmin(fmax(level, -128.0F), 127.0F) - zero);
  }
}
