// A prompt in 16 bits, on the tensor cores. With G and D as in gated_delta_simd.cpp, and a chunk's
// tokens as rows,
//
//   U = M (V - G K S)     M = (I + beta D K K^T below the diagonal)^-1 beta
//   O = G Q S + P U       P = D Q K^T, up to the diagonal
//   S = G[last] S + K^T D[last] U
//
// M and P don't depend on S, so one kernel prepares them for all chunks at once. The next takes the
// chunks in order, and the last normalizes and gates. S is summed in float32 throughout.
#pragma once

#include "kernels/cuda/warp_product.cuh"
#include "ops/gated_delta/problem.cuh"

namespace opkiln::ops::delta {

inline constexpr int kThreads = 128;
inline constexpr int kEight = 8;  // The values in 16 bytes.
inline constexpr int kTokenBlocks = kChunk / 8;
inline constexpr int kKeyBlocks = kUsualSize / 8;
static_assert(kChunk == kWarpSize);

// One head's chunk as the scan wants it in shared memory. A token past the run's end has no key, no
// beta and no decay, so it changes nothing.
template <class T>
struct alignas(16) Chunk {
  T keys[kChunk][kUsualSize + kEight];  // These two have unit length.
  T queries[kChunk][kUsualSize + kEight];
  T solver[kChunk][kChunk + kEight];    // M.
  T overlaps[kChunk][kChunk + kEight];  // P.
  float decays_before[kChunk];          // G.
  float decays_after[kChunk];           // D[last].
};

// The rows of a block whose grid is [chunk][head].
struct ChunkRows {
  int first;
  int count;
  bool has_state;
  bool starts_run;

  __device__ explicit ChunkRows(const Problem& problem) {
    const FoundRun run = problem.run_of_chunk(blockIdx.x);
    first = run.first_token + run.offset * kChunk;
    count = max(min(run.tokens - run.offset * kChunk, kChunk), 0);
    has_state = count > 0 && run.slot >= 0;
    starts_run = run.offset == 0;
  }
};

// What the first kernel leaves for the scan.
template <class T>
struct Prepared {
  Chunk<T>* chunks;   // [chunk][head]
  int* first_chunks;  // Each run's, at its first token.
};

// Sixteen lanes share a vector, and a block takes a chunk's in four rounds.
inline constexpr int kVectorLanes = kUsualSize / kEight;
inline constexpr int kRounds = kChunk * kVectorLanes / kThreads;

__device__ inline int own_feature() { return threadIdx.x % kVectorLanes * kEight; }
__device__ inline int own_token(int round) {
  return (round * kThreads + threadIdx.x) / kVectorLanes;
}

// This thread's eight features in each round. Past the chunk's end, the last token's.
template <class T>
__device__ void load_vectors(uint4 (&words)[kRounds], const T* first, int64_t pitch,
                             const ChunkRows& rows) {
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int row = rows.first + min(own_token(round), rows.count - 1);
    words[round] = *reinterpret_cast<const uint4*>(first + row * pitch + own_feature());
  }
}

template <class T>
struct Widened {
  float2 pairs[4];

  __device__ explicit Widened(const uint4& words) {
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = widen_pair<T>(word_of(words, i));
  }

  // Of the whole vector.
  __device__ float squared_length() const {
    float sum = 0;
#pragma unroll
    for (const float2 pair : pairs) sum = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, sum));
    return warp_sum<kVectorLanes>(sum);
  }

  __device__ uint4 times(float factor) const {
    const auto word = [&](int i) {
      return round_pair<T>({pairs[i].x * factor, pairs[i].y * factor});
    };
    return {word(0), word(1), word(2), word(3)};
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    prepare_kernel(const Problem problem, const Prepared<T> prepared) {
  // Less would still be zero in effect, and would cost the sums of logarithms their precision.
  constexpr float kLeastLogDecay = -30;
  __shared__ alignas(16) T vectors[2 * kChunk][kUsualSize + kEight];  // Keys, then queries.
  __shared__ alignas(16) float system[kChunk][kChunk + 4];            // Transposed.
  __shared__ float log_decays[kChunk];                                // Of G, to base 2.
  __shared__ float betas[kChunk];
  const HeadView<T, kUsualSize> head(problem, blockIdx.y);
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  await_earlier_kernels();
  const ChunkRows rows(problem);
  if (!rows.has_state) return;
  Chunk<T>& chunk = prepared.chunks[int64_t{blockIdx.x} * head.heads + head.index];

  if (rows.starts_run && head.index == 0 && threadIdx.x == 0) {
    prepared.first_chunks[rows.first] = blockIdx.x;
  }
  uint4 loaded[2][kRounds];
  load_vectors(loaded[0], head.key, head.qkv_pitch, rows);
  load_vectors(loaded[1], head.query, head.qkv_pitch, rows);
  if (warp == 0) {
    const float2 steps = head.load_steps(rows.first + min(lane, rows.count - 1));
    float sum = -problem.decay_rates[head.index] * softplus(steps.y + problem.dt_bias[head.index]);
    sum = lane >= rows.count ? 0 : (sum < kLeastLogDecay ? kLeastLogDecay : sum);
#pragma unroll
    for (int distance = 1; distance < kChunk; distance *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane >= distance) sum += earlier;
    }
    log_decays[lane] = sum * kLog2E;
    betas[lane] = lane < rows.count ? sigmoid(steps.x) : 0;
    chunk.decays_before[lane] = expf(sum);
    chunk.decays_after[lane] = expf(__shfl_sync(kAllLanes, sum, kChunk - 1) - sum);
  }
#pragma unroll
  for (int at = 0; at < 2 * kRounds; ++at) {
    const bool is_key = at < kRounds;
    const int token = own_token(at % kRounds);
    const Widened<T> values(loaded[at / kRounds][at % kRounds]);
    const float scale = rsqrtf(values.squared_length() + kLengthEps);
    const uint4 unit = values.times(token < rows.count ? scale : 0);
    reinterpret_cast<uint4&>(vectors[is_key ? token : kChunk + token][own_feature()]) = unit;
    reinterpret_cast<uint4&>((is_key ? chunk.keys : chunk.queries)[token][own_feature()]) = unit;
  }
  __syncthreads();

  // Two warps have K K^T, and two Q K^T.
  float dots[kTokenBlocks][4] = {};
#pragma unroll
  for (int column = 0; column < kUsualSize; column += 16) {
    add_dot_products<kTokenBlocks>(dots, load_fragment(vectors + 16 * warp, column), vectors,
                                   column);
  }
#pragma unroll
  for (int at = 0; at < 2 * kTokenBlocks; ++at) {
    const int t = warp % 2 * 16 + at % 2 * 8 + lane / 4;
    const int s = at / 2 * 8 + lane % 4 * 2;
    const auto decayed = [&](int c) {
      const float dot =
          dots[at / 2][at % 2 * 2 + c] * power_of_two(log_decays[t] - log_decays[s + c]);
      return s + c <= t ? dot : 0;
    };
    const float2 pair = {decayed(0), decayed(1)};
    if (warp < 2) {
      system[s][t] = betas[t] * pair.x;
      system[s + 1][t] = betas[t] * pair.y;
    } else {
      reinterpret_cast<uint32_t&>(chunk.overlaps[t][s]) = round_pair<T>(pair);
    }
  }
  __syncthreads();

  // Each lane finds a column of M by forward substitution.
  if (warp != 0) return;
  float solved[kChunk];
#pragma unroll
  for (int t = 0; t < kChunk; ++t) solved[t] = t == lane ? betas[lane] : 0;
#pragma unroll
  for (int s = 0; s < kChunk; ++s) {
    chunk.solver[s][lane] = T(solved[s]);
#pragma unroll
    for (int t = s + 1; t < kChunk; ++t) solved[t] = fmaf(-system[s][t], solved[s], solved[t]);
  }
}

// Turns O into the result, in place. The grid is [chunk][head].
template <class T>
__global__ void __launch_bounds__(kThreads) gate_kernel(const Problem problem) {
  const HeadView<T, kUsualSize> head(problem, blockIdx.y);
  await_earlier_kernels();
  const ChunkRows rows(problem);
  if (rows.count == 0) return;
  uint4 outputs[kRounds];
  uint4 gates[kRounds];
  load_vectors(outputs, head.y, head.y_pitch, rows);
  load_vectors(gates, head.gate, problem.gate_pitch, rows);
  const auto gains = reinterpret_cast<const Vector<float2, 4>&>(problem.norm[own_feature()]);
  // O lacks the queries' 1 / sqrt(K), so that float16 keeps more of its small values.
  const float eps = problem.eps * kUsualSize;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    Widened<T> values(outputs[round]);
    const float scale = rsqrtf(values.squared_length() / kUsualSize + eps);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 gate = widen_pair<T>(word_of(gates[round], i));
      values.pairs[i].x *= gains[i].x * gate.x * sigmoid(gate.x);
      values.pairs[i].y *= gains[i].y * gate.y * sigmoid(gate.y);
    }
    T* target = head.y + (rows.first + own_token(round)) * head.y_pitch + own_feature();
    if (own_token(round) >= rows.count) continue;
    *reinterpret_cast<uint4*>(target) = rows.has_state ? values.times(scale) : uint4{};
  }
}

}  // namespace opkiln::ops::delta
