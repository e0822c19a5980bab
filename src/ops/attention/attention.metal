// AttentionShape in attention.h says where things lie.
#include "kernels/metal/tensors.metal.h"

using namespace opkiln;

enum : int { kKeyBlock = 16, kMaxHeadSize = 256, kFeaturesPerLane = kMaxHeadSize / tiles::kLanes };

kernel void rotary_angles(device const long* position, device const float* frequencies,
                          device float* angles, constant float& gain, constant uint& pairs,
                          constant uint& count, uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  const long token = index / pairs;
  const float angle =
      (static_cast<float>(*position) + static_cast<float>(token)) * frequencies[index % pairs];
  angles[index + token * pairs] = precise::cos(angle) * gain;
  angles[index + (token + 1) * pairs] = precise::sin(angle) * gain;
}

#define OPKILN_SHAPE_PARAMETERS                                                            \
  device const long *position, constant int2 &head_counts, constant int2 &size_and_tokens, \
      constant int2 &capacity_and_window
#define OPKILN_SHAPE                                                               \
  {                                                                                \
    *position, head_counts.x, head_counts.y, size_and_tokens.x, size_and_tokens.y, \
        capacity_and_window.x, capacity_and_window.y                               \
  }

struct Shape {
  long start;
  int heads;
  int key_heads;
  int size;
  int tokens;
  int capacity;
  int window;

  bool fits() const { return start >= 0 && start <= capacity - tokens; }
  long query_at(long token, int head) const { return (token * heads + head) * size; }
  long value_at(long key_head, int slot) const { return (key_head * capacity + slot) * size; }
  long key_at(long key_head, int slot) const {
    return value_at(key_head, slot - slot % kKeyBlock) + slot % kKeyBlock;
  }
};

// A SIMD group for each query, key and value of each token. Queries go to scratch, and the others
// to the caches.
kernel void rotate_heads(device const void* qkv, device const float* angles,
                         device const void* query_norm, device const void* key_norm,
                         device float* queries, device half* keys, device half* values,
                         constant ulong& dtypes, constant float& eps, constant float& key_scale,
                         constant float& value_scale, OPKILN_SHAPE_PARAMETERS,
                         uint2 group [[threadgroup_position_in_grid]],
                         uint lane [[thread_index_in_simdgroup]]) {
  const Shape shape = OPKILN_SHAPE;
  if (!shape.fits()) return;
  const int head = group.x;
  const long token = group.y;
  const int slot = static_cast<int>(shape.start + token);
  const Floats x = {qkv, dtype_at(dtypes, 0)};
  const long first = (token * (shape.heads + 2 * shape.key_heads) + head) * shape.size;
  const int key_head = head - shape.heads;
  if (key_head >= shape.key_heads) {
    const long at = shape.value_at(key_head - shape.key_heads, slot);
    for (int d = lane; d < shape.size; d += tiles::kLanes) {
      values[at + d] = half(x[first + d] * value_scale);
    }
    return;
  }

  const bool is_query = key_head < 0;
  const Floats gains = {is_query ? query_norm : key_norm, dtype_at(dtypes, is_query ? 1 : 2)};
  float scale = 1.0F;
  if (gains.exists()) {
    float squares = 0.0F;
    for (int d = lane; d < shape.size; d += tiles::kLanes) squares += x[first + d] * x[first + d];
    scale = precise::rsqrt(simd_sum(squares) / static_cast<float>(shape.size) + eps);
  }
  const int pairs = shape.size / 2;
  for (int d = lane; d < pairs; d += tiles::kLanes) {
    const float a = x[first + d] * (gains.exists() ? gains[d] * scale : 1.0F);
    const float b = x[first + pairs + d] * (gains.exists() ? gains[pairs + d] * scale : 1.0F);
    const float cosine = angles[token * shape.size + d];
    const float sine = angles[token * shape.size + pairs + d];
    const float2 turned = float2(a * cosine - b * sine, b * cosine + a * sine);
    if (is_query) {
      queries[shape.query_at(token, head) + d] = turned.x;
      queries[shape.query_at(token, head) + pairs + d] = turned.y;
    } else {
      keys[shape.key_at(key_head, slot) + d * kKeyBlock] = half(turned.x * key_scale);
      keys[shape.key_at(key_head, slot) + (pairs + d) * kKeyBlock] = half(turned.y * key_scale);
    }
  }
}

// A threadgroup for each query. Its SIMD groups interleave runs of 32 positions, each with a
// softmax of its own that it rescales as it goes. A lane scores one position, then mixes a few
// features.
kernel void attend(device const float* queries, device const half* keys, device const half* values,
                   device void* y, constant ulong& dtypes, constant float& scale,
                   constant float& value_scale, OPKILN_SHAPE_PARAMETERS,
                   uint2 group [[threadgroup_position_in_grid]],
                   uint index [[thread_index_in_threadgroup]]) {
  const int simdgroups = tiles::kVectorSimdgroups;
  threadgroup float weights[simdgroups][tiles::kLanes];
  threadgroup float mixes[simdgroups][kMaxHeadSize];
  threadgroup float peaks[simdgroups];
  threadgroup float totals[simdgroups];
  const Shape shape = OPKILN_SHAPE;
  const WritableFloats results = {y, dtype_at(dtypes, 0)};
  const long query = shape.query_at(group.y, group.x);
  if (!shape.fits()) {
    for (int d = index; d < shape.size; d += simdgroups * tiles::kLanes)
      results.set(query + d, 0.0F);
    return;
  }
  const int lane = index % tiles::kLanes;
  const int own = index / tiles::kLanes;
  const int key_head = group.x / (shape.heads / shape.key_heads);
  const int last = static_cast<int>(shape.start + group.y);
  const int first = max(last - shape.window + 1, 0);

  float peak = -FLT_MAX;
  float total = 0.0F;
  float mixed[kFeaturesPerLane] = {};
  for (int run = first - first % tiles::kLanes + own * tiles::kLanes; run <= last;
       run += simdgroups * tiles::kLanes) {
    float score = -INFINITY;
    if (run + lane >= first && run + lane <= last) {
      device const half* key = keys + shape.key_at(key_head, run + lane);
      score = 0.0F;
      for (int d = 0; d < shape.size; ++d) {
        score = fma(queries[query + d], float(key[d * kKeyBlock]), score);
      }
      score *= scale;
    }
    const float new_peak = fmax(peak, simd_max(score));
    const float decay = precise::exp(peak - new_peak);
    const float weight = precise::exp(score - new_peak);
    peak = new_peak;
    total = total * decay + simd_sum(weight);
    weights[own][lane] = weight;
    simdgroup_barrier(mem_flags::mem_threadgroup);
#pragma unroll
    for (int i = 0; i < kFeaturesPerLane; ++i) {
      const int d = i * tiles::kLanes + lane;
      if (d >= shape.size) continue;
      mixed[i] *= decay;
      for (int slot = max(run, first); slot <= min(run + tiles::kLanes - 1, last); ++slot) {
        const float value = float(values[shape.value_at(key_head, slot) + d]);
        mixed[i] = fma(weights[own][slot - run], value, mixed[i]);
      }
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
  }

#pragma unroll
  for (int i = 0; i < kFeaturesPerLane; ++i) {
    if (i * tiles::kLanes < shape.size) mixes[own][i * tiles::kLanes + lane] = mixed[i];
  }
  if (lane == 0) {
    peaks[own] = peak;
    totals[own] = total;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (int d = index; d < shape.size; d += simdgroups * tiles::kLanes) {
    for (int other = 0; other < simdgroups; ++other) peak = fmax(peak, peaks[other]);
    float sum = 0.0F;
    float divisor = 0.0F;
    for (int other = 0; other < simdgroups; ++other) {
      const float decay = precise::exp(peaks[other] - peak);
      sum += mixes[other][d] * decay;
      divisor += totals[other] * decay;
    }
    results.set(query + d, sum / (divisor * value_scale));
  }
}
