// The softmax of a token's queries that share a key head, up to eight: first each warp's, over its
// positions, and then the sums of those.
#pragma once

#include "kernels/cuda/hopper.cuh"
#include "ops/attention/stage.cuh"

namespace opkiln::ops::attend {

inline constexpr int kDecodeRows = 8;

template <int Size>
using Queries = Float16[kDecodeRows][Size + 8];

// What some positions give for one row. Its size keeps a warp's rows in different banks.
template <int Size>
struct alignas(16) Share {
  float mix[Size];
  float2 softmax;  // The greatest score, and the sum of weights.
};

// A warp's running softmax. The rows are the tensor cores' eight columns, so lane (g, t) has a part
// of rows 2t and 2t + 1, numbered by `c`.
template <int Size, class Cell>
class DecodeRows {
 public:
  struct Scores {
    float values[4];  // [2e + c]
  };

  __device__ static Scores scores(const Problem& problem, const Queries<Size>& queries,
                                  const Stage<Size, Cell>& stage, float scale) {
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < Size / 16; i += 2) {
      const uint4 words = load_matrices(&queries[lane() % 8][16 * i + lane() / 8 * 8]);
      mma<__half>(sums[0], stage.key(i), words.x, words.y);
      mma<__half>(sums[1], stage.key(i + 1), words.z, words.w);
    }
    Scores result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      result.values[i] =
          stage.scaled_score(problem, position_of(i / 2), (sums[0][i] + sums[1][i]) * scale);
    }
    if (problem.soft_cap != 0) {
#pragma unroll
      for (float& score : result.values) score = problem.capped(score);
    }
    return result;
  }

  __device__ void add(const Problem& problem, Scores scores, const Stage<Size, Cell>& stage,
                      unsigned seen) {
    float* weights = scores.values;
    const auto sees = [&](int e) { return (seen >> position_of(e) & 1) != 0; };
    float shrinks[2];
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      if (!sees(0)) weights[c] = -INFINITY;
      if (!sees(1)) weights[2 + c] = -INFINITY;
      float peak = fmaxf(peaks_[c], fmaxf(weights[c], weights[2 + c]));
#pragma unroll
      for (int distance = 4; distance < kWarpSize; distance *= 2) {
        peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, distance));
      }
      shrinks[c] = power_of_two(peaks_[c] - peak);
      peaks_[c] = peak;
      weights[c] = power_of_two(weights[c] - peak);
      weights[2 + c] = power_of_two(weights[2 + c] - peak);
      totals_[c] = fmaf(totals_[c], shrinks[c], weights[c] + weights[2 + c]);
    }
    uint32_t words[2];
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      words[e] =
          round_pair<__half>({stage.scaled_weight(problem, position_of(e), weights[2 * e]),
                              stage.scaled_weight(problem, position_of(e), weights[2 * e + 1])});
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(words[e]));
    }
#pragma unroll
    for (int i = 0; i < Size / 16; ++i) {
#pragma unroll
      for (int value = 0; value < 4; ++value) mixes_[i][value] *= shrinks[value % 2];
      mma<__half>(mixes_[i], stage.value(problem, i), words[0], words[1]);
    }
  }

  __device__ void leave(Share<Size> (&shares)[kDecodeRows]) const {
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      Share<Size>& share = shares[lane() % 4 * 2 + c];
      float total = totals_[c];
#pragma unroll
      for (int distance = 4; distance < kWarpSize; distance *= 2) {
        total += __shfl_xor_sync(kAllLanes, total, distance);
      }
#pragma unroll
      for (int i = 0; i < Size / 8; ++i) {
        share.mix[Stage<Size, Cell>::feature_of(i / 2, i % 2, lane() / 4)] =
            mixes_[i / 2][i % 2 * 2 + c] * (1 / Stage<Size, Cell>::kValueGain);
      }
      if (lane() < 4) share.softmax = {peaks_[c], total};
    }
  }

 private:
  __device__ static int position_of(int e) { return Stage<Size, Cell>::position_of(e, lane() / 4); }

  float mixes_[Size / 16][4] = {};
  float peaks_[2] = {kLowest, kLowest};
  float totals_[2] = {};
};

// One row's share in a warp's registers: a lane has two features of each 64.
template <int Size>
struct RowMix {
  static constexpr int kSentBytes = (Size + 2) * sizeof(float);

  float2 mix[Size / 64] = {};
  float peak = kLowest;
  float total = 0;

  __device__ static int feature_of(int i) { return 64 * i + 2 * lane(); }

  template <int Count, class ShareOf>
  __device__ static RowMix sum_of(const ShareOf& share_of) {
    RowMix sum;
    float2 softmaxes[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      softmaxes[i] = share_of(i).softmax;
      sum.peak = fmaxf(sum.peak, softmaxes[i].x);
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const float weight = power_of_two(softmaxes[i].x - sum.peak);
      sum.total = fmaf(weight, softmaxes[i].y, sum.total);
      sum.add_mix(share_of(i).mix, weight);
    }
    return sum;
  }

  // The token's own position, and the sink.
  __device__ void add_last(float score, const float* value, float sink) {
    const float highest = fmaxf(peak, fmaxf(score, sink));
    const float shrink = power_of_two(peak - highest);
    const float weight = power_of_two(score - highest);
    total = total * shrink + weight + power_of_two(sink - highest);
    peak = highest;
#pragma unroll
    for (float2& pair : mix) pair = {pair.x * shrink, pair.y * shrink};
    add_mix(value, weight);
  }

  // To these places in the shared memory of block `rank` of the cluster.
  __device__ void send(Share<Size>& share, Barrier& arrivals, int rank) const {
    const auto send_pair = [&](void* target, float2 pair) {
      asm volatile(
          "{ .reg .b32 target, barrier;\n"
          "mapa.shared::cluster.u32 target, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;\n"
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32"
          " [target], {%3, %4}, [barrier]; }" ::"r"(shared_address(target)),
          "r"(shared_address(&arrivals)), "r"(rank), "f"(pair.x), "f"(pair.y)
          : "memory");
    };
#pragma unroll
    for (int i = 0; i < Size / 64; ++i) send_pair(&share.mix[feature_of(i)], mix[i]);
    if (lane() == 0) send_pair(&share.softmax, {peak, total});
  }

 private:
  __device__ void add_mix(const float* other, float weight) {
#pragma unroll
    for (int i = 0; i < Size / 64; ++i) {
      const float2 pair = *reinterpret_cast<const float2*>(other + feature_of(i));
      mix[i] = {fmaf(weight, pair.x, mix[i].x), fmaf(weight, pair.y, mix[i].y)};
    }
  }
};

}  // namespace opkiln::ops::attend
