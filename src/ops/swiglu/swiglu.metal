#include "kernels/metal/tensors.metal.h"

using namespace opkiln;

kernel void swiglu(device const void* gate_and_up, device void* y, constant ulong& dtypes,
                   constant uint& width, constant uint& count, constant float& linear,
                   constant float& cubic, uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  const Floats inputs = {gate_and_up, dtype_at(dtypes, 0)};
  const long at = 2 * static_cast<long>(index) - index % width;
  const float gate = inputs[at];
  const float sloped = gate * fma(gate * cubic, gate, linear);
  store_float(y, inputs.dtype, index, gate / (1.0F + precise::exp(-sloped)) * inputs[at + width]);
}
