// Wide loads and warp sums, for kernels that move more than they compute.
#pragma once

#include <cstdint>

#include "opkiln/cuda.cuh"

namespace opkiln::cuda {

// Neighbours that move in as few instructions as their size allows, up to 16 bytes each.
template <class T, int Count>
struct alignas(sizeof(T) * Count < 16 ? sizeof(T) * Count : 16) Vector {
  T values[Count];

  __device__ T& operator[](int index) { return values[index]; }
  __device__ const T& operator[](int index) const { return values[index]; }
};

template <class... Data>
bool are_aligned(const Data*... data) {
  return ((reinterpret_cast<uintptr_t>(data) % 16 == 0) && ...);
}

// Over each run of `Lanes` lanes, all of which get the same bits.
template <int Lanes = kWarpSize>
__device__ float warp_sum(float value) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

template <int Lanes = kWarpSize>
__device__ float warp_max(float value) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

}  // namespace opkiln::cuda
