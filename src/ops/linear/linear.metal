#include "quant/metal/products.metal.h"

using namespace opkiln;

template <int Bits, bool HasLevels>
kernel void linear_vector(OPKILN_PRODUCT_PARAMETERS, OPKILN_PACKED_WEIGHT_PARAMETERS,
                          uint2 group [[threadgroup_position_in_grid]],
                          uint2 threads [[threads_per_threadgroup]],
                          uint index [[thread_index_in_threadgroup]]) {
  threadgroup PartialSums partial;
  multiply_row_tile<Bits, HasLevels>(partial, OPKILN_PRODUCT, OPKILN_PACKED_WEIGHT, 0, group,
                                     threads.x, index);
}

OPKILN_EACH_WIDTH(linear_vector)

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

kernel void prepare_token(device const void* x, device float* prepared, constant ulong& dtypes,
                          constant int& rounds, OPKILN_PACKED_WEIGHT_PARAMETERS,
                          uint token [[threadgroup_position_in_grid]],
                          uint index [[thread_index_in_threadgroup]]) {
  threadgroup Extremes slots;
  const PackedWeight weight = OPKILN_PACKED_WEIGHT;
  const long first = static_cast<long>(token) * weight.columns;
  prepare_row(slots, {x, dtype_at(dtypes, 0)}, first, prepared, first, weight, rounds, index);
}
