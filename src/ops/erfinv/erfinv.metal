#pragma METAL fp contract(off)

#include "kernels/metal/tensors.metal.h"
// After Metal's library, whose functions it calls.
#include "ops/erfinv/erfinv_math.h"

using namespace opkiln;

kernel void erfinv_forward(device const void* x, device void* y, constant ulong& dtypes,
                           constant uint& count, uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  const DType dtype = dtype_at(dtypes, 0);
  store_float(y, dtype, index, ops::erfinv_float(load_float(x, dtype, index)));
}

kernel void erfinv_backward(device const void* x, device const void* grad_y, device void* grad_x,
                            constant ulong& dtypes, constant uint& count,
                            uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  const DType dtype = dtype_at(dtypes, 0);
  const float slope = ops::erfinv_slope_float(load_float(x, dtype, index));
  store_float(grad_x, dtype, index, slope * load_float(grad_y, dtype, index));
}
