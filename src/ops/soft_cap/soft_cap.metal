#include <metal_stdlib>

using namespace metal;

kernel void soft_cap(device const float* x, device float* y, constant float& cap,
                     constant uint& count, uint index [[thread_position_in_grid]]) {
  if (index < count) y[index] = cap * precise::tanh(x[index] / cap);
}
