// The recurrence itself, in float32: for decode, and for what the chunks' kernels don't take.
//
// A block holds one head's state in registers, a few rows in each warp. With g the decay,
// u = beta (v - g k S) and o = g q S + (q . k) u, so one pass over S reads it for both.
#pragma once

#include "ops/gated_delta/problem.cuh"

namespace opkiln::ops::delta {

inline constexpr int kRecurrenceWarps = 16;
inline constexpr int kRecurrenceThreads = kRecurrenceWarps * kWarpSize;

// Thread i's share of a token: feature i of each vector, or zero.
template <class T>
struct TokenShare {
  T query = {};
  T key = {};
  T value = {};
  T gate = {};
  Vector<T, 2> steps;

  __device__ TokenShare(const Problem& problem, int row, int head)
      : steps(problem.load_steps<T>(row, head)) {
    const T* qkv = static_cast<const T*>(problem.qkv) + threadIdx.x;
    if (threadIdx.x < problem.key_size) {
      query = qkv[problem.query_at(row, head)];
      key = qkv[problem.key_at(row, head)];
    }
    if (threadIdx.x < problem.value_size) {
      value = qkv[problem.value_at(row, head)];
      gate = static_cast<const T*>(problem.gate)[problem.output_at(row, head) + threadIdx.x];
    }
  }
};

// Heads of up to Size features, padded with zeros. The grid is [run][head].
template <class T, int Size>
__global__ void __launch_bounds__(kRecurrenceThreads) recurrence_kernel(const Problem problem) {
  constexpr int kRows = Size / kRecurrenceWarps;
  constexpr int kColumns = Size / kWarpSize;
  __shared__ float2 keys_and_queries[Size];
  __shared__ float2 reads[kRecurrenceWarps][Size];  // Each warp's part of k S and q S.
  __shared__ float updates[Size];
  __shared__ float squares[kColumns];
  __shared__ float shared_decay;
  const int head = blockIdx.y;
  const int feature = threadIdx.x;
  const int warp = feature / kWarpSize;
  const int lane = feature % kWarpSize;
  const int width = problem.value_size;

  // The runs may not be final yet, but a wrong guess costs only the prefetch.
  if (warp == 0) {
    const PlacedRun guess = problem.runs.run(blockIdx.x, problem.chunks);
    const int share = problem.key_size * width / kWarpSize;
    const float* part = problem.state + problem.state_at(guess.slot, head) + lane * share;
    if (guess.tokens > 0 && guess.slot >= 0 && reinterpret_cast<uintptr_t>(part) % 16 == 0) {
      prefetch(part, share * sizeof(float));
    }
  }
  await_earlier_kernels();
  const PlacedRun run = problem.runs.run(blockIdx.x, problem.chunks);
  if (run.tokens == 0 || run.tokens >= problem.chunks.fewest) return;
  const int end_row = run.first_row + run.tokens;
  T* y = static_cast<T*>(problem.y) + feature;
  if (run.slot < 0) {
    for (int row = run.first_row; row < end_row && feature < width; ++row) {
      y[problem.output_at(row, head)] = {};
    }
    return;
  }

  TokenShare<T> next(problem, run.first_row, head);
  const float rate = problem.decay_rates[head];
  const float dt_bias = problem.dt_bias[head];
  const float gain = feature < width ? problem.norm[feature] : 0;
  float* stored = problem.state + problem.state_at(run.slot, head) + warp * kRows * width + lane;
  const auto has_column = [&](int j) {
    return warp * kRows < problem.key_size && lane + j * kWarpSize < width;
  };
  float state[kRows][kColumns];
#pragma unroll
  for (int at = 0; at < kRows * kColumns; ++at) {
    const int i = at / kColumns;
    const int j = at % kColumns;
    state[i][j] = has_column(j) && !run.is_fresh ? stored[i * width + j * kWarpSize] : 0;
  }

#pragma unroll 1
  for (int row = run.first_row; row < end_row; ++row) {
    const TokenShare<T> token = next;
    if (feature < Size) keys_and_queries[feature] = {token.key, token.query};
    if (row + 1 < end_row) next = TokenShare<T>(problem, row + 1, head);
    __syncthreads();

    // Scaling q and k to unit length is left to what they produce.
    float key_scale = 0;
    float query_scale = 0;
    float overlap = 0;
    if (feature < Size) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        const auto [k, q] = keys_and_queries[lane + j * kWarpSize];
        key_scale = fmaf(k, k, key_scale);
        query_scale = fmaf(q, q, query_scale);
        overlap = fmaf(k, q, overlap);
      }
      key_scale = rsqrtf(warp_sum(key_scale) + kLengthEps);
      query_scale = rsqrtf(warp_sum(query_scale) + kLengthEps) * rsqrtf(problem.key_size);
      overlap = warp_sum(overlap);
    }
    float keys[kRows];
    float2 sums[kColumns] = {};
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const auto [k, q] = keys_and_queries[warp * kRows + i];
      keys[i] = k;
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        sums[j] = {fmaf(k, state[i][j], sums[j].x), fmaf(q, state[i][j], sums[j].y)};
      }
    }
#pragma unroll
    for (int j = 0; j < kColumns; ++j) reads[warp][lane + j * kWarpSize] = sums[j];
    __syncthreads();

    float output = 0;
    if (feature < Size) {
      float2 read = {};
#pragma unroll
      for (const auto& part : reads) read = {read.x + part[feature].x, read.y + part[feature].y};
      const float decay = expf(-rate * softplus(token.steps[1] + dt_bias));
      const float update =
          sigmoid(token.steps[0]) * (token.value - decay * key_scale * read.x) * key_scale;
      updates[feature] = update;
      output = fmaf(overlap, update, decay * read.y) * query_scale;
      const float sum = warp_sum(output * output);
      if (lane == 0) squares[warp] = sum;
      if (feature == 0) shared_decay = decay;
    }
    __syncthreads();

    const float decay = shared_decay;
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      const float update = updates[lane + j * kWarpSize];
#pragma unroll
      for (int i = 0; i < kRows; ++i) state[i][j] = fmaf(keys[i], update, decay * state[i][j]);
    }
    if (feature < width) {
      float sum = 0;
#pragma unroll
      for (const float part : squares) sum += part;
      const float normed = output * rsqrtf(sum / width + problem.eps) * gain;
      y[problem.output_at(row, head)] = T(normed * token.gate * sigmoid(token.gate));
    }
  }

#pragma unroll
  for (int at = 0; at < kRows * kColumns; ++at) {
    const int i = at / kColumns;
    const int j = at % kColumns;
    if (has_column(j)) stored[i * width + j * kWarpSize] = state[i][j];
  }
}

}  // namespace opkiln::ops::delta
