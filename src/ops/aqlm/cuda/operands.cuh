// Reads operands of any float dtype, eight values at a time.
#pragma once

#include <cstdint>

#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/vectors.cuh"

namespace opkiln::ops::aqlm {

using namespace opkiln::cuda;

using Eight = Vector<float, 8>;

template <class T>
__device__ void add_stored(Eight& sum, const void* data, int64_t index) {
  const auto stored = *reinterpret_cast<const Vector<T, 8>*>(static_cast<const T*>(data) + index);
#pragma unroll
  for (int i = 0; i < 8; ++i) sum[i] += stored[i];
}

// The address is a multiple of 16.
__device__ inline void add_eight(Eight& sum, const void* data, DType dtype, int64_t index) {
  if (dtype == DType::kFloat16) return add_stored<Float16>(sum, data, index);
  if (dtype == DType::kBFloat16) return add_stored<BFloat16>(sum, data, index);
  add_stored<float>(sum, data, index);
}

}  // namespace opkiln::ops::aqlm
