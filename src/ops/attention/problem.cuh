// What the attention kernels share. Queries and weights are rounded to float16, as the cache is;
// sums are float32. Scores are logarithms to base 2.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/features.cuh"
#include "kernels/cuda/floats.cuh"
#include "kernels/cuda/vectors.cuh"
#include "kernels/cuda/warp_product.cuh"
#include "ops/attention/attention.h"
#include "ops/runs.cuh"

namespace opkiln::ops::attend {

using namespace opkiln::cuda;

inline constexpr int kMostSplits = kWarpSize;
inline constexpr int kNowhere = -1;
// Finite, so that a row that has seen no position yet gets weights of zero and not NaN.
inline constexpr float kLowest = -3e38F;

__device__ inline int lane() { return threadIdx.x % kWarpSize; }

// An array of one of kFloats, or none. Loading is apart from widening, so that a lane can have many
// loads in flight whatever the dtype.
struct Floats {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;

  __device__ Floats from(int64_t index) const {
    return {static_cast<const char*>(data) + (index << (dtype == DType::kFloat32 ? 2 : 1)), dtype};
  }

  // Neighbours, from each of two indices on.
  template <int Count>
  __device__ void load_bits(int2 first, uint2 (&bits)[Count]) const {
    const auto load = [&](const auto* cells) {
#pragma unroll
      for (int i = 0; i < Count; ++i) bits[i] = {(cells + first.x)[i], (cells + first.y)[i]};
    };
    if (dtype == DType::kFloat32) return load(static_cast<const uint32_t*>(data));
    load(static_cast<const uint16_t*>(data));
  }

  __device__ float2 widen(uint2 bits) const {
    if (dtype == DType::kFloat16) return widen_pair<__half>(bits.x | bits.y << 16);
    const int shift = dtype == DType::kBFloat16 ? 16 : 0;
    return {__uint_as_float(bits.x << shift), __uint_as_float(bits.y << shift)};
  }
};

// When there are few rows, several blocks share their positions. Each leaves its mix of values, and
// that mix's greatest score and sum of weights, for merge().
struct Splits {
  int count = 1;
  float* mixes = nullptr;       // [token][head][split][feature]
  float2* softmaxes = nullptr;  // [token][head][split]
};

struct Problem {
  AttentionShape shape;
  DeviceRuns runs;
  // In a step with prompts, decode() takes the runs of one token, and numbers only their tokens.
  bool parts_lone_tokens;

  Floats qkv;
  Floats query_norm;
  Floats key_norm;
  const float* angles;
  int pairs;
  float eps;
  bool norms_values;
  bool only_reads;
  float query_scale;
  float key_scale;
  float value_scale;

  void* keys;
  void* values;
  bool has_int8_cache;
  bool has_aligned_caches;
  const int32_t* pages;  // Or null.
  int slots;
  int context;

  float scale;     // Of the scores.
  float soft_cap;  // Or 0.
  float query_growth;
  int growth_period;
  const float* sinks;  // Or null.
  void* y;             // In qkv's dtype.
  Splits splits;

  // A run that doesn't fit the cache counts as none.
  __device__ FoundRun checked(const FoundRun& run) const {
    return run.slot < slots && run.position <= context - run.tokens ? run : FoundRun{};
  }
  __device__ FoundRun find_token(int index, bool only_lone, const DeviceRuns::Words& first) const {
    const auto units_of = [=](int tokens) { return only_lone && tokens > 1 ? 0 : tokens; };
    return checked(runs.find(index, units_of, first));
  }
  __device__ FoundRun find_token(int index, bool only_lone) const {
    return find_token(index, only_lone, runs.load(0));
  }

  __device__ int first_visible(int position) const {
    return max(position - static_cast<int>(shape.window) + 1, 0);
  }

  // Apart from place_in(), so that a kernel can ask for a page well before it needs it.
  __device__ int page_of(int slot, int position) const {
    const int index = static_cast<unsigned>(position) / kPage;
    return pages == nullptr ? index : __ldcg(pages + int64_t{slot} * (context / kPage) + index);
  }
  __device__ int place_in(int page, int position) const {
    const bool is_held = pages == nullptr || (page >= 0 && page < shape.capacity / kPage);
    return is_held ? page * kPage + (position & (kPage - 1)) : kNowhere;
  }

  __device__ float scale_at(int position) const {
    if (query_growth == 0) return scale;
    return scale * (1 + query_growth * __logf(static_cast<float>(1 + position / growth_period)));
  }
  __device__ float capped(float score) const {
    return soft_cap * tanhf(__fdividef(score, soft_cap));
  }
  __device__ float sink_of(int head) const {
    return sinks == nullptr ? -INFINITY : sinks[head] * kLog2E;
  }

  // What turns a mix into a result. A row that is in no run has no weights, and gives zeros.
  __device__ float normalizer(float total) const {
    return total == 0 ? 0 : __fdividef(1, total * value_scale);
  }
  __device__ int64_t row_at(int token, int head) const {
    return int64_t{token} * shape.heads + head;
  }

  // Writes `Count` pairs of a row's features, of which pair_of(i) gives one and feature_of(i) where
  // it goes: to y if `is_final`, or else to the mixes of the splits.
  template <int Count, class FeatureOf, class PairOf>
  __device__ void store(bool is_final, int64_t row, const FeatureOf& feature_of,
                        const PairOf& pair_of) const {
    const auto write = [&](auto* cells, const auto& round) {
      cells += row * shape.size;
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        const auto pair = round(pair_of(i));
        using Rounded = std::remove_const_t<decltype(pair)>;
        if (feature_of(i) < shape.size) *reinterpret_cast<Rounded*>(cells + feature_of(i)) = pair;
      }
    };
    if (!is_final || qkv.dtype == DType::kFloat32) {
      write(is_final ? static_cast<float*>(y) : splits.mixes, [](float2 pair) { return pair; });
    } else if (qkv.dtype == DType::kFloat16) {
      write(static_cast<__half*>(y), [](float2 pair) { return round_pair<__half>(pair); });
    } else {
      write(static_cast<__nv_bfloat16*>(y),
            [](float2 pair) { return round_pair<__nv_bfloat16>(pair); });
    }
  }
};

__device__ inline void prefetch_line(const void* data) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(data));
}

// Calls body(size, cell) with the least size that the kernels are compiled for and that holds a
// head, and with a value of the caches' type.
template <class Body>
auto visit_cache(const Problem& problem, const Body& body) {
  const auto with = [&](auto size) {
    return problem.has_int8_cache ? body(size, int8_t{}) : body(size, Float16{});
  };
  if (problem.shape.size <= 64) return with(std::integral_constant<int, 64>());
  if (problem.shape.size <= 128) return with(std::integral_constant<int, 128>());
  if (problem.shape.size <= 256) return with(std::integral_constant<int, 256>());
  return with(std::integral_constant<int, kMaxHeadSize>());
}

// One kernel, for tokens that are alone in their runs. It is right for others too, but each then
// rotates all the keys of its run before it.
bool can_decode(const Problem& problem, int tokens);
Status decode(const Queue& queue, const Problem& problem, int tokens);

// For any runs: one kernel rotates and writes the cache, and another attends.
Status prefill(const Queue& queue, const Problem& problem);

Status reserve_splits(Context& context, Problem& problem, int tokens, int64_t count);
Status merge(const Queue& queue, const Problem& problem, int tokens, bool only_lone);

}  // namespace opkiln::ops::attend
