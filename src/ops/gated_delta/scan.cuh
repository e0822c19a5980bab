// Takes a run's chunks in order, by the equations of chunks.cuh.
#pragma once

#include "ops/gated_delta/chunks.cuh"

namespace opkiln::ops::delta {

inline constexpr int kScanColumns = 16 * kThreads / kWarpSize;
inline constexpr int kStages = 3;

template <class T>
struct Stage {
  Chunk<T> chunk;
  T values[kChunk][kScanColumns + kEight];

  // For kThreads threads.
  __device__ void start_loading(const Chunk<T>& source, const T* first_value, int64_t pitch,
                                int tokens) {
    constexpr int kCopies = sizeof(Chunk<T>) / sizeof(uint4);
    const int thread = threadIdx.x;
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
      const bool inside = token < tokens;
      copy_async(&values[token][column], first_value + (inside ? token * pitch + column : 0),
                 inside);
    }
  }
};

// Sixteen columns of S, transposed, as a warp's sums. Everything else is transposed with it, so
// that each product's result is the next one's operand A, and no warp needs another's.
template <class T>
struct StateColumns {
  float sums[kKeyBlocks][4];

  // Calls body(sum, its stored value).
  template <class Body>
  __device__ void for_each(float* stored, const Body& body) {
    const int lane = threadIdx.x % kWarpSize;
    stored += lane % 4 * 2 * kUsualSize + lane / 4;
#pragma unroll
    for (int at = 0; at < 4 * kKeyBlocks; ++at) {
      body(sums[at / 4][at % 4], stored[(at / 4 * 8 + at % 2) * kUsualSize + at / 2 % 2 * 8]);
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

// A block's first kThreads only copy. After those, it has a warp for each sixteen of its columns.
// The grid is [long run][head][columns].
template <class T>
__global__ void __launch_bounds__(2 * kThreads)
    scan_kernel(const Problem problem, const Prepared<T> prepared) {
  extern __shared__ uint4 shared[];
  auto* stages = reinterpret_cast<Stage<T>*>(shared);
  const HeadView<T, kUsualSize> head(problem, blockIdx.y);
  const int first_column = blockIdx.z * kScanColumns;
  await_earlier_kernels(/*admits_next=*/false);
  const FoundRun run = problem.long_run(blockIdx.x);
  if (run.tokens == 0 || run.slot < 0) return;
  const int count = (run.tokens + kChunk - 1) / kChunk;
  // Both roles meet once for each chunk: it has arrived, and the one before it is done with.
  const auto meet = [] { asm volatile("bar.sync 1, %0;" ::"n"(2 * kThreads) : "memory"); };

  if (threadIdx.x < kThreads) {
    const int64_t first_chunk = prepared.first_chunks[run.first_token];
#pragma unroll 1
    for (int next = 0; next < count + kStages - 1; ++next) {
      if (next >= kStages - 1) {
        asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
        meet();
      }
      if (next < count) {
        stages[next % kStages].start_loading(
            prepared.chunks[(first_chunk + next) * head.heads + head.index],
            head.value + (run.first_token + next * kChunk) * head.qkv_pitch + first_column,
            head.qkv_pitch, run.tokens - next * kChunk);
      }
      asm volatile("cp.async.commit_group;" ::: "memory");
    }
    return;
  }

  const int column = (threadIdx.x - kThreads) / kWarpSize * 16;
  float* stored = problem.state + head.state_at(run.slot) + first_column + column;
  StateColumns<T> state = {};
  if (run.position > 0) state.for_each(stored, [](float& sum, float value) { sum = value; });
  T* y = head.y + run.first_token * head.y_pitch + first_column + column;
#pragma unroll 1
  for (int at = 0; at < count; ++at, y += kChunk * head.y_pitch) {
    meet();
    state.advance(stages[at % kStages], column, y, head.y_pitch, run.tokens - at * kChunk);
  }
  admit_next_kernel();
  state.for_each(stored, [](float sum, float& value) { value = sum; });
}

}  // namespace opkiln::ops::delta
