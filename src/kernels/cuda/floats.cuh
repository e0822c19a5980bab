// The GPU's own float types and approximations, for kernels that count their instructions.
#pragma once

#include <cmath>

#include "kernels/cuda/mma.cuh"

namespace opkiln::cuda {

inline constexpr float kLog2E = M_LOG2E;

// As visit_float(), with the types that the hardware rounds to.
template <class Body>
decltype(auto) visit_native(DType dtype, const Body& body) {
  return dtype == DType::kFloat32 ? body(float{}) : visit_half(dtype, body);
}

// These are right to about 22 bits, and give zero for a denormal.
__device__ inline float power_of_two(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

__device__ inline float sigmoid(float x) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + power_of_two(-kLog2E * x)));
  return inverse;
}

}  // namespace opkiln::cuda
