#include "kernels/metal/matmul.metal.h"

using namespace opkiln;

struct FloatWeight {
  Floats values;
  int rows;
  int columns;

  int feature(int column) const { return column; }

  Span span(int row, int column) const {
    Span result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int first = column + 4 * i;
      result.fours[i] = values.four(static_cast<long>(row) * columns + first, columns - first);
    }
    return result;
  }
};

kernel void dense_vector(OPKILN_PRODUCT_PARAMETERS, device const void* values,
                         constant ulong& dtypes, uint2 group [[threadgroup_position_in_grid]],
                         uint index [[thread_index_in_threadgroup]]) {
  const Product product = OPKILN_PRODUCT;
  const FloatWeight weight = {{values, dtype_at(dtypes, 0)}, product.outputs, product.inputs};
  multiply_vector(product, weight, group, index);
}

kernel void dense_matrix(OPKILN_PRODUCT_PARAMETERS, device const void* values,
                         constant ulong& dtypes, uint2 group [[threadgroup_position_in_grid]],
                         uint index [[thread_index_in_threadgroup]]) {
  threadgroup Panels panels;
  const Product product = OPKILN_PRODUCT;
  const FloatWeight weight = {{values, dtype_at(dtypes, 0)}, product.outputs, product.inputs};
  multiply_matrix<false>(panels, product, weight, group, index);
}
