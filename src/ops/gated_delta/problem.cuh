// What Gated DeltaNet's CUDA kernels share.
#pragma once

#include "kernels/cuda/features.cuh"
#include "kernels/cuda/vectors.cuh"
#include "ops/gated_delta/gated_delta.h"
#include "ops/run_search.cuh"

namespace opkiln::ops::delta {

using namespace opkiln::cuda;

inline constexpr int kChunk = 32;
inline constexpr int kUsualSize = 128;  // That of every published model's keys and values.

struct Problem {
  RunSearch runs;
  Pieces chunks;  // A run that is too short for them goes token by token.
  const void* qkv;
  const void* gate;
  const void* beta_and_dt;
  float* state;
  const float* decay_rates;
  const float* dt_bias;
  const float* norm;
  void* y;
  int heads;
  int key_heads;
  int key_size;
  int value_size;
  float eps;

  __device__ int64_t qkv_width() const { return 2 * key_heads * key_size + heads * value_size; }

  // These count elements: of qkv, of gate and y, and of state.
  __device__ int64_t query_at(int row, int head) const {
    return row * qkv_width() + head / (heads / key_heads) * key_size;
  }
  __device__ int64_t key_at(int row, int head) const {
    return query_at(row, head) + key_heads * key_size;
  }
  __device__ int64_t value_at(int row, int head) const {
    return row * qkv_width() + 2 * key_heads * key_size + head * value_size;
  }
  __device__ int64_t output_at(int row, int head) const {
    return (int64_t{row} * heads + head) * value_size;
  }
  __device__ int64_t state_at(int slot, int head) const {
    return (int64_t{slot} * heads + head) * key_size * value_size;
  }

  // A token's beta and time step, as they are stored.
  template <class T>
  __device__ Vector<T, 2> load_steps(int row, int head) const {
    const T* both = static_cast<const T*>(beta_and_dt) + int64_t{row} * 2 * heads + head;
    return {{both[0], both[heads]}};
  }
};

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

__device__ inline float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

}  // namespace opkiln::ops::delta
