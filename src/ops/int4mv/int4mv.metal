#include "kernels/metal/matmul.metal.h"

using namespace opkiln;

struct Nibbles {
  device const uchar* bytes;
  Floats scales_and_zeros;
  int rows;
  int columns;
  int group_size;

  int feature(int column) const { return column; }

  uint eight_codes(int row, int column) const {
    const long first = (static_cast<long>(row) * columns + column) / 2;
    if (column + 8 <= columns) {
      return as_type<uint>(uchar4(*reinterpret_cast<device const packed_uchar4*>(bytes + first)));
    }
    uint word = 0;
    for (int i = 0; column + 2 * i < columns; ++i) word |= uint(bytes[first + i]) << (8 * i);
    return word;
  }

  Span span(int row, int column) const {
    const long at = (static_cast<long>(column / group_size) * rows + row) * 2;
    const float4 scale = float4(scales_and_zeros[at]);
    const float4 zero = float4(scales_and_zeros[at + 1]);
    const uint words[2] = {eight_codes(row, column), eight_codes(row, column + 8)};
    Span result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 levels = (uint4(words[i / 2] >> (i % 2 * 16)) >> uint4(0, 4, 8, 12)) & 15U;
      result.fours[i] = fma(scale, float4(levels) - 8.0F, zero);
    }
    return result;
  }
};

kernel void int4mv_vector(OPKILN_PRODUCT_PARAMETERS, device const uchar* bytes,
                          device const void* pairs, constant ulong& dtypes,
                          constant int& group_size, uint2 group [[threadgroup_position_in_grid]],
                          uint index [[thread_index_in_threadgroup]]) {
  const Product product = OPKILN_PRODUCT;
  const Nibbles weight = {
      bytes, {pairs, dtype_at(dtypes, 0)}, product.outputs, product.inputs, group_size};
  multiply_vector(product, weight, group, index);
}

kernel void int4mv_matrix(OPKILN_PRODUCT_PARAMETERS, device const uchar* bytes,
                          device const void* pairs, constant ulong& dtypes,
                          constant int& group_size, uint2 group [[threadgroup_position_in_grid]],
                          uint index [[thread_index_in_threadgroup]]) {
  threadgroup Panels panels;
  const Product product = OPKILN_PRODUCT;
  const Nibbles weight = {
      bytes, {pairs, dtype_at(dtypes, 0)}, product.outputs, product.inputs, group_size};
  multiply_matrix<false>(panels, product, weight, group, index);
}
