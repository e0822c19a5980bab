// What Gated DeltaNet's CUDA kernels share.
#pragma once

#include "kernels/cuda/features.cuh"
#include "kernels/cuda/floats.cuh"
#include "kernels/cuda/vectors.cuh"
#include "ops/gated_delta/gated_delta.h"
#include "ops/runs.cuh"

namespace opkiln::ops::delta {

using namespace opkiln::cuda;

inline constexpr int kChunk = 32;
inline constexpr int kUsualSize = 128;  // That of every published model's keys and values.

struct Problem {
  DeviceRuns runs;
  int64_t slots;
  int fewest_for_chunks;  // A shorter run goes token by token.
  const void* qkv;
  const void* gate;  // These two point to the first column that is read.
  const void* beta_and_dt;
  int64_t gate_pitch;
  int64_t beta_pitch;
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

  __device__ FoundRun short_run(int index) const {
    return runs.find_any(index, slots,
                         [this](int tokens) { return int{tokens > 0 && !is_long(tokens)}; });
  }
  __device__ FoundRun long_run(int index) const {
    return runs.find_any(index, slots, [this](int tokens) { return int{is_long(tokens)}; });
  }
  __device__ FoundRun run_of_chunk(int index) const {
    return runs.find_any(index, slots, [this](int tokens) {
      return is_long(tokens) ? (tokens + kChunk - 1) / kChunk : 0;
    });
  }
  __device__ bool is_long(int tokens) const { return tokens >= fewest_for_chunks; }
};

// Where a head's numbers lie, for the step's first token. With a Size, the compiler knows that
// keys and values have it.
template <class T, int Size>
struct HeadView {
  int key_size;
  int value_size;
  int heads;
  int index;
  int64_t qkv_pitch;
  int64_t y_pitch;
  int64_t beta_pitch;
  const T* query;
  const T* key;
  const T* value;
  const T* gate;
  const T* beta;
  T* y;

  __device__ HeadView(const Problem& problem, int head)
      : key_size(Size > 0 ? Size : problem.key_size),
        value_size(Size > 0 ? Size : problem.value_size),
        heads(problem.heads),
        index(head),
        qkv_pitch(2 * problem.key_heads * key_size + heads * value_size),
        y_pitch(heads * value_size),
        beta_pitch(problem.beta_pitch),
        query(static_cast<const T*>(problem.qkv) + head * problem.key_heads / heads * key_size),
        key(query + problem.key_heads * key_size),
        value(static_cast<const T*>(problem.qkv) + qkv_pitch - y_pitch + head * value_size),
        gate(static_cast<const T*>(problem.gate) + head * value_size),
        beta(static_cast<const T*>(problem.beta_and_dt) + head),
        y(static_cast<T*>(problem.y) + head * value_size) {}

  __device__ int64_t state_at(int slot) const {
    return (int64_t{slot} * heads + index) * key_size * value_size;
  }

  // A token's beta and time step, as they are stored.
  __device__ float2 load_steps(int row) const {
    const T* both = beta + row * beta_pitch;
    return {both[0], both[heads]};
  }
};

__device__ inline float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

}  // namespace opkiln::ops::delta
