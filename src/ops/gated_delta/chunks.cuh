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

  __device__ explicit ChunkRows(const Problem& problem) {
    const PlacedRun run = problem.runs.run_of_piece(blockIdx.x, problem.chunks);
    const int skipped = (blockIdx.x - run.first_piece) * kChunk;
    first = run.first_row + skipped;
    count = run.tokens == 0 ? 0 : min(run.tokens - skipped, kChunk);
    has_state = count > 0 && run.slot >= 0;
  }
};

// Sixteen lanes share a vector of up to kUsualSize features, and a block takes eight at a time.
inline constexpr int kVectorLanes = kUsualSize / kEight;
inline constexpr int kVectorsAtOnce = kThreads / kVectorLanes;

template <class T>
__device__ float squared_length(const Vector<T, kEight>& values) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kEight; ++i) sum = fmaf(values[i], values[i], sum);
  return warp_sum<kVectorLanes>(sum);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    prepare_kernel(const Problem problem, Chunk<T>* chunks) {
  using Values = Vector<T, kEight>;
  // Less would still be zero in effect, and would cost the sums of logarithms their precision.
  constexpr float kLeastLogDecay = -30;
  __shared__ alignas(16) T vectors[2 * kChunk][kUsualSize + kEight];  // Keys, then queries.
  __shared__ alignas(16) float system[kChunk][kChunk + 4];            // Transposed.
  __shared__ float log_decays[kChunk];                                // Of G.
  __shared__ float betas[kChunk];
  const int head = blockIdx.y;
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  await_earlier_kernels();
  const ChunkRows rows(problem);
  if (!rows.has_state) return;
  Chunk<T>& chunk = chunks[int64_t{blockIdx.x} * problem.heads + head];

  constexpr int kRounds = 2 * kChunk / kVectorsAtOnce;
  const int feature = threadIdx.x % kVectorLanes * kEight;
  const auto token_of = [](int round) {
    return round % (kRounds / 2) * kVectorsAtOnce + threadIdx.x / kVectorLanes;
  };
  Values loaded[kRounds] = {};
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    if (token_of(round) >= rows.count || feature >= problem.key_size) continue;
    const int row = rows.first + token_of(round);
    const int64_t at =
        round < kRounds / 2 ? problem.key_at(row, head) : problem.query_at(row, head);
    loaded[round] =
        *reinterpret_cast<const Values*>(static_cast<const T*>(problem.qkv) + at + feature);
  }
  if (warp == 0) {
    const auto steps = problem.load_steps<T>(rows.first + min(lane, rows.count - 1), head);
    float sum = -problem.decay_rates[head] * softplus(float{steps[1]} + problem.dt_bias[head]);
    sum = lane >= rows.count ? 0 : (sum < kLeastLogDecay ? kLeastLogDecay : sum);
#pragma unroll
    for (int distance = 1; distance < kChunk; distance *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, sum, distance);
      if (lane >= distance) sum += earlier;
    }
    log_decays[lane] = sum;
    betas[lane] = lane < rows.count ? sigmoid(steps[0]) : 0;
    chunk.decays_before[lane] = expf(sum);
    chunk.decays_after[lane] = expf(__shfl_sync(kAllLanes, sum, kChunk - 1) - sum);
  }
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    Values& values = loaded[round];
    const float scale = rsqrtf(squared_length(values) + kLengthEps);
#pragma unroll
    for (int i = 0; i < kEight; ++i) values[i] = T(float{values[i]} * scale);
    const bool is_key = round < kRounds / 2;
    const int token = token_of(round);
    reinterpret_cast<Values&>(vectors[is_key ? token : kChunk + token][feature]) = values;
    reinterpret_cast<Values&>((is_key ? chunk.keys : chunk.queries)[token][feature]) = values;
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
      const float dot = dots[at / 2][at % 2 * 2 + c];
      return s + c <= t ? dot * __expf(log_decays[t] - log_decays[s + c]) : 0;
    };
    if (warp < 2) {
      system[s][t] = betas[t] * decayed(0);
      system[s + 1][t] = betas[t] * decayed(1);
    } else {
      reinterpret_cast<uint32_t&>(chunk.overlaps[t][s]) = round_pair<T>({decayed(0), decayed(1)});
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

// The scan's block has a warp for each sixteen columns of S, and as many that only copy.
inline constexpr int kScanColumns = 16 * kThreads / kWarpSize;
inline constexpr int kStages = 3;

template <class T>
struct Stage {
  Chunk<T> chunk;
  T values[kChunk][kScanColumns + kEight];

  __device__ void start_loading(const Problem& problem, const Chunk<T>& source,
                                const T* first_value, int tokens, int columns) {
    constexpr int kCopies = sizeof(Chunk<T>) / sizeof(uint4);
    const int thread = threadIdx.x - kThreads;
#pragma unroll
    for (int done = 0; done < kCopies; done += kThreads) {
      if (done + thread >= kCopies) break;
      copy_async(reinterpret_cast<uint4*>(&chunk) + done + thread,
                 reinterpret_cast<const uint4*>(&source) + done + thread, true);
    }
#pragma unroll
    for (int done = 0; done < kChunk * kScanColumns / kEight; done += kThreads) {
      const int token = (done + thread) / (kScanColumns / kEight);
      const int column = (done + thread) % (kScanColumns / kEight) * kEight;
      const bool inside = token < tokens && column < columns;
      copy_async(&values[token][column],
                 first_value + (inside ? token * problem.qkv_width() + column : 0), inside);
    }
  }
};

// Sixteen columns of S, transposed, as a warp's sums. Everything else is transposed with it, so
// that each product's result is the next one's operand A, and no warp needs another's.
template <class T>
struct StateColumns {
  float sums[kKeyBlocks][4];

  // Calls body(sum, its place in the stored state).
  template <class Body>
  __device__ void for_each(const Problem& problem, const Body& body) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int at = 0; at < 4 * kKeyBlocks; ++at) {
      const int row = at / 4 * 8 + lane % 4 * 2 + at % 2;
      if (at / 4 * 8 >= problem.key_size) continue;
      body(sums[at / 4][at % 4], row * problem.value_size + at / 2 % 2 * 8 + lane / 4);
    }
  }

  // Writes O to `y`, whose rows are `pitch` apart.
  __device__ void advance(const Stage<T>& stage, int column, T* y, int64_t pitch, int tokens) {
    const Chunk<T>& chunk = stage.chunk;
    const int lane = threadIdx.x % kWarpSize;
    const float decay = chunk.decays_before[kChunk - 1];
    float errors[kTokenBlocks][4] = {};
    float outputs[kTokenBlocks][4] = {};
#pragma unroll
    for (int block = 0; block < kKeyBlocks; block += 2) {
      const Fragment state = round_fragment<T>(sums + block);
      add_dot_products<kTokenBlocks>(errors, state, chunk.keys, 8 * block);
      add_dot_products<kTokenBlocks>(outputs, state, chunk.queries, 8 * block);
#pragma unroll
      for (int at = 0; at < 8; ++at) sums[block + at / 4][at % 4] *= decay;
    }
    const auto factors_of = [&](const float* decays, int block) {
      return reinterpret_cast<const float2*>(decays)[4 * block + lane % 4];
    };
    const auto scale = [](float(&block)[4], float2 factors) {
#pragma unroll
      for (int at = 0; at < 4; ++at) block[at] *= at % 2 == 0 ? factors.x : factors.y;
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 values = load_transposed(
          &stage.values[16 * half + lane % 8 + lane / 16 * 8][column + lane / 8 % 2 * 8]);
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        const int block = 2 * half + at / 2;
        const float2 value = widen_pair<T>(word_of(values, at));
        const float2 before = factors_of(chunk.decays_before, block);
        float* pair = errors[block] + at % 2 * 2;
        pair[0] = fmaf(-before.x, pair[0], value.x);
        pair[1] = fmaf(-before.y, pair[1], value.y);
        if (at % 2 == 0) scale(outputs[block], before);
      }
    }
    const auto add_triangle = [](float(*result)[4], const float(*a)[4], const auto* triangle) {
      add_dot_products<kTokenBlocks>(result, round_fragment<T>(a), triangle, 0);
      add_dot_products<kTokenBlocks / 2>(result + 2, round_fragment<T>(a + 2), triangle + 16, 16);
    };
    float updates[kTokenBlocks][4] = {};
    add_triangle(updates, errors, chunk.solver);
    add_triangle(outputs, updates, chunk.overlaps);
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) {
      scale(updates[block], factors_of(chunk.decays_after, block));
    }
    add_product<kKeyBlocks>(sums, round_fragment<T>(updates), chunk.keys);
    add_product<kKeyBlocks>(sums, round_fragment<T>(updates + 2), chunk.keys + 16);
#pragma unroll
    for (int at = 0; at < 2 * kTokenBlocks; ++at) {
      uint32_t pair = round_pair<T>({outputs[at / 2][at % 2 * 2], outputs[at / 2][at % 2 * 2 + 1]});
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
      const int token = at / 2 * 8 + lane / 4;
      T* target = y + token * pitch + at % 2 * 8 + lane % 4 * 2;
      if (token < tokens) *reinterpret_cast<uint32_t*>(target) = pair;
    }
  }
};

// The grid is [run][head][columns].
template <class T>
__global__ void __launch_bounds__(2 * kThreads)
    scan_kernel(const Problem problem, const Chunk<T>* chunks) {
  extern __shared__ uint4 shared[];
  auto* stages = reinterpret_cast<Stage<T>*>(shared);
  const int head = blockIdx.y;
  const int first_column = blockIdx.z * kScanColumns;
  await_earlier_kernels(/*admits_next=*/false);
  const PlacedRun run = problem.runs.run(blockIdx.x, problem.chunks);
  if (run.tokens < problem.chunks.fewest || run.slot < 0) return;
  const int count = (run.tokens + kChunk - 1) / kChunk;
  // Both roles meet once for each chunk: it has arrived, and the one before it is done with.
  const auto meet = [] { asm volatile("bar.sync 1, %0;" ::"n"(2 * kThreads) : "memory"); };

  if (threadIdx.x >= kThreads) {
#pragma unroll 1
    for (int next = 0; next < count + kStages - 1; ++next) {
      if (next >= kStages - 1) {
        asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
        meet();
      }
      if (next < count) {
        const int64_t value_at =
            problem.value_at(run.first_row + next * kChunk, head) + first_column;
        stages[next % kStages].start_loading(
            problem, chunks[int64_t{run.first_piece + next} * problem.heads + head],
            static_cast<const T*>(problem.qkv) + value_at, run.tokens - next * kChunk,
            problem.value_size - first_column);
      }
      asm volatile("cp.async.commit_group;" ::: "memory");
    }
    return;
  }

  const int column = threadIdx.x / kWarpSize * 16;
  const bool has_columns = first_column + column < problem.value_size;
  float* stored = problem.state + problem.state_at(run.slot, head) + first_column + column;
  StateColumns<T> state = {};
  if (has_columns && !run.is_fresh) {
    state.for_each(problem, [&](float& sum, int at) { sum = stored[at]; });
  }
  const int64_t pitch = problem.heads * problem.value_size;
  T* y =
      static_cast<T*>(problem.y) + problem.output_at(run.first_row, head) + first_column + column;
#pragma unroll 1
  for (int at = 0; at < count; ++at, y += kChunk * pitch) {
    meet();
    if (has_columns)
      state.advance(stages[at % kStages], column, y, pitch, run.tokens - at * kChunk);
  }
  admit_next_kernel();
  if (has_columns) state.for_each(problem, [&](float sum, int at) { stored[at] = sum; });
}

// Turns O into the result, in place. The grid is [chunk][head].
template <class T>
__global__ void __launch_bounds__(kThreads) gate_kernel(const Problem problem) {
  using Values = Vector<T, kEight>;
  constexpr int kRounds = kChunk / kVectorsAtOnce;
  await_earlier_kernels();
  const ChunkRows rows(problem);
  const int feature = threadIdx.x % kVectorLanes * kEight;
  const auto place_of = [&](int round) {
    const int token = round * kVectorsAtOnce + threadIdx.x / kVectorLanes;
    const bool inside = token < rows.count && feature < problem.value_size;
    return inside ? (problem.output_at(rows.first + token, blockIdx.y) + feature) / kEight : -1;
  };
  Values outputs[kRounds] = {};
  Values gates[kRounds] = {};
  Vector<float, kEight> gains = {};
  if (rows.has_state && feature < problem.value_size) {
    gains = reinterpret_cast<const Vector<float, kEight>&>(problem.norm[feature]);
  }
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    if (place_of(round) < 0 || !rows.has_state) continue;
    outputs[round] = static_cast<const Values*>(problem.y)[place_of(round)];
    gates[round] = static_cast<const Values*>(problem.gate)[place_of(round)];
  }
  // O lacks the queries' 1 / sqrt(K), so that float16 keeps more of its small values.
  const float eps = problem.eps * problem.key_size;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    Values& values = outputs[round];
    const float mean_square = squared_length(values) / problem.value_size;
    const float scale = rows.has_state ? rsqrtf(mean_square + eps) : 0;
#pragma unroll
    for (int i = 0; i < kEight; ++i) {
      const float gate = gates[round][i];
      values[i] = T(float{values[i]} * scale * gains[i] * gate * sigmoid(gate));
    }
    if (place_of(round) >= 0) static_cast<Values*>(problem.y)[place_of(round)] = values;
  }
}

}  // namespace opkiln::ops::delta
