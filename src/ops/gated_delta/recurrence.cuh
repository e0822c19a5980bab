// The recurrence itself, in float32: for decode, and for what the chunks' kernels don't take.
//
// With g the decay, u = beta (v - g k S) and o = g q S + (q . k) u, so one pass over S reads it for
// both. A warp has sixteen columns of a head, so only the norm needs the others.
#pragma once

#include "kernels/cuda/hopper.cuh"
#include "ops/gated_delta/problem.cuh"

namespace opkiln::ops::delta {

inline constexpr int kWarpColumns = 16;
inline constexpr int kRowGroups = 8;
inline constexpr int kUsualRows = kUsualSize / kRowGroups;

using Four = Vector<float, 4>;

// A lane's share of a state: four columns of an eighth of the rows. It is held in registers if the
// head has the usual size and all is aligned.
template <bool IsUsual>
struct StateShare {
  float* stored;
  int pitch;
  Four held[IsUsual ? kUsualRows : 1];

  __device__ void open(int rows, bool is_fresh) {
#pragma unroll(IsUsual ? kUsualRows : 1)
    for (int i = 0; i < rows; ++i) {
      if (is_fresh) set(i, {});
      if (IsUsual && !is_fresh) set(i, reinterpret_cast<const Four&>(stored[i * pitch]));
    }
  }

  __device__ Four get(int i) const {
    if constexpr (IsUsual) return held[i];
    const float* row = stored + i * pitch;
    return {{row[0], row[1], row[2], row[3]}};
  }

  __device__ void set(int i, const Four& values) {
#pragma unroll
    for (int j = 0; j < 4; ++j) (IsUsual ? held[i][j] : stored[i * pitch + j]) = values[j];
  }

  __device__ void close() const {
#pragma unroll
    for (int i = 0; i < kUsualRows && IsUsual; ++i) {
      reinterpret_cast<Four&>(stored[i * pitch]) = held[i];
    }
  }
};

// The Count values at `data`, to be indexed: loaded at once, or else only pointed to.
template <bool IsUsual, int Count, class T>
__device__ auto values_at(const T* data) {
  if constexpr (IsUsual) {
    return *reinterpret_cast<const Vector<T, Count>*>(data);
  } else {
    return data;
  }
}

__device__ inline float sum_over_rows(float value) {
#pragma unroll
  for (int distance = kWarpSize / kRowGroups; distance < kWarpSize; distance *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// Adds up a number from each of a head's warps, which are in `parts` blocks of a cluster. Slots
// take turns, so that one barrier serves each sum.
class HeadSum {
 public:
  using Slots = float4[2][kMaxDeltaHeadSize / kWarpColumns];

  __device__ HeadSum(Slots& slots, int parts) : slots_(slots), parts_(parts) {}

  __device__ float operator()(float value, int turn) const {
    const int lane = threadIdx.x % kWarpSize;
    const int warps = blockDim.x / kWarpSize;
    float4* slots = slots_[turn % 2];
    if (lane == 0) slots[threadIdx.x / kWarpSize].x = value;
#if __CUDA_ARCH__ >= 900
    if (parts_ > 1) {
      sync_cluster();
      const bool exists = lane < parts_ * warps;
      return warp_sum(exists ? load_from_block(&slots[lane % warps].x, lane / warps).x : 0);
    }
#endif
    __syncthreads();
    return warp_sum(lane < warps ? slots[lane].x : 0);
  }

  // A block must stay while another may read its slots.
  __device__ void finish() const {
#if __CUDA_ARCH__ >= 900
    if (parts_ > 1) meet_cluster();
#endif
  }

 private:
  Slots& slots_;
  int parts_;
};

// The grid is one row of [short run][head][part].
template <class T, bool IsUsual>
__global__ void __launch_bounds__(2 * (IsUsual ? kUsualSize : kMaxDeltaHeadSize), IsUsual ? 2 : 1)
    recurrence_kernel(const Problem problem, int parts) {
  __shared__ HeadSum::Slots slots;
  const HeadSum head_sum(slots, parts);
  const HeadView<T, IsUsual ? kUsualSize : 0> head(problem, blockIdx.x / parts % problem.heads);
  const int unit = blockIdx.x / parts / problem.heads;
  const int part = blockIdx.x % parts;
  const int thread = part * blockDim.x + threadIdx.x;
  const int warp = thread / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int rows = head.key_size / kRowGroups;
  const int first_row = lane / 4 * rows;
  const int column = warp * kWarpColumns + lane % 4 * 4;

  // The runs may not be final yet, but a wrong guess costs only the prefetch.
  if (IsUsual && thread < kWarpSize) {
    const FoundRun guess = problem.short_run(unit);
    constexpr int kShare = kUsualSize * kUsualSize / kWarpSize;
    if (guess.tokens > 0 && guess.slot >= 0) {
      prefetch(problem.state + head.state_at(guess.slot) + lane * kShare, kShare * sizeof(float));
    }
  }
  await_earlier_kernels();
  const FoundRun run = problem.short_run(unit);
  if (run.tokens == 0) return;
  const int end = run.first_token + run.tokens;
  if (run.slot < 0) {
    for (int token = run.first_token; token < end && thread < head.value_size; ++token) {
      head.y[token * head.y_pitch + thread] = T{};
    }
    return;
  }

  StateShare<IsUsual> state;
  state.pitch = head.value_size;
  state.stored = problem.state + head.state_at(run.slot) + first_row * state.pitch + column;
  state.open(rows, run.position == 0);
  const float rate = problem.decay_rates[head.index];
  const float dt_bias = problem.dt_bias[head.index];
  const int own = column + lane / 4 % 4;  // The result that this lane finishes.
  const float gain = problem.norm[own];
#pragma unroll 1
  for (int token = run.first_token; token < end; ++token) {
    const int64_t row = token * head.qkv_pitch;
    const auto keys = values_at<IsUsual, kUsualRows>(head.key + row + first_row);
    const auto queries = values_at<IsUsual, kUsualRows>(head.query + row + first_row);
    const auto values = values_at<IsUsual, 4>(head.value + row + column);
    const float gate = head.gate[token * problem.gate_pitch + own];
    const float2 steps = head.load_steps(token);
    const float decay = expf(-rate * softplus(steps.y + dt_bias));

    // Scaling q and k to unit length is left to what they produce.
    float key_squares = 0;
    float query_squares = 0;
    float overlap = 0;
    Four by_key = {};
    Four by_query = {};
#pragma unroll(IsUsual ? kUsualRows : 2)
    for (int i = 0; i < rows; ++i) {
      const float k = keys[i];
      const float q = queries[i];
      key_squares = fmaf(k, k, key_squares);
      query_squares = fmaf(q, q, query_squares);
      overlap = fmaf(k, q, overlap);
      const Four held = state.get(i);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        by_key[j] = fmaf(k, held[j], by_key[j]);
        by_query[j] = fmaf(q, held[j], by_query[j]);
      }
    }
    const float key_scale = rsqrtf(sum_over_rows(key_squares) + kLengthEps);
    const float query_scale = rsqrtf((sum_over_rows(query_squares) + kLengthEps) * head.key_size);
    overlap = sum_over_rows(overlap);
    Four updates;
    float output = 0;
    float sum = 0;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float recalled = decay * key_scale * sum_over_rows(by_key[j]);
      updates[j] = sigmoid(steps.x) * (float{values[j]} - recalled) * key_scale;
      const float read =
          fmaf(overlap, updates[j], decay * sum_over_rows(by_query[j])) * query_scale;
      sum = fmaf(read, read, sum);
      if (column + j == own) output = read;
    }
    sum = head_sum(warp_sum<4>(sum), token);
    const float normed = output * rsqrtf(sum / head.value_size + problem.eps) * gain;
    if (lane < kWarpColumns) head.y[token * head.y_pitch + own] = T(normed * gate * sigmoid(gate));
#pragma unroll(IsUsual ? kUsualRows : 2)
    for (int i = 0; i < rows; ++i) {
      Four held = state.get(i);
#pragma unroll
      for (int j = 0; j < 4; ++j) held[j] = fmaf(keys[i], updates[j], decay * held[j]);
      state.set(i, held);
    }
  }
  state.close();
  head_sum.finish();
}

}  // namespace opkiln::ops::delta
