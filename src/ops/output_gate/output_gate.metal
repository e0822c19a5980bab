// A thread for each element of the first input.
#include "kernels/metal/tensors.metal.h"

using namespace opkiln;

kernel void split_gates(device const void* projected, device void* qkv, device void* gates,
                        constant DType& dtype, constant uint& width, constant uint& gates_width,
                        constant uint& head_size, constant uint& count,
                        uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  const uint row = index / width;
  const uint column = index % width;
  const uint halves = min(column, 2 * gates_width) / head_size;
  const uint place = column - (halves + 1) / 2 * head_size;
  const float value = load_float(projected, dtype, index);
  if (halves % 2 == 1) {
    store_float(gates, dtype, row * gates_width + place, value);
  } else {
    store_float(qkv, dtype, row * (width - gates_width) + place, value);
  }
}

kernel void sigmoid_gate(device const void* x, device const void* gates, device void* y,
                         constant DType& dtype, constant uint& count,
                         uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  const float gate = load_float(gates, dtype, index);
  store_float(y, dtype, index, load_float(x, dtype, index) / (1.0F + precise::exp(-gate)));
}
