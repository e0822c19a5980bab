// AttentionShape in attention.h says where things lie.
#include "kernels/metal/attend.metal.h"
#include "kernels/metal/runs.metal.h"

using namespace opkiln;

enum : int { kKeyBlock = 16, kPage = 128, kMaxHeadSize = 512 };
enum : int { kFeaturesPerLane = kMaxHeadSize / tiles::kLanes };

kernel void rotary_angles(device const long* runs, device const float* frequencies,
                          device float* angles, constant float& gain, constant uint& pairs,
                          constant uint& count, constant int& listed,
                          uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  const long token = index / pairs;
  const Run run = run_of(runs, listed, count / pairs, token);
  const float position =
      static_cast<float>(run.position) + static_cast<float>(token - run.first_token);
  const float angle = position * frequencies[index % pairs];
  angles[index + token * pairs] = precise::cos(angle) * gain;
  angles[index + (token + 1) * pairs] = precise::sin(angle) * gain;
}

#define OPKILN_SHAPE_PARAMETERS                                                                   \
  device const long *runs, constant int &listed, device const int *pages,                         \
      constant int2 &slots_and_pages, constant int2 &head_counts, constant int2 &size_and_tokens, \
      constant int2 &capacity_and_window
#define OPKILN_SHAPE                                                                               \
  {                                                                                                \
    run_of(runs, listed, size_and_tokens.y, group.y), group.y, pages, slots_and_pages.x,           \
        slots_and_pages.y, head_counts.x, head_counts.y, size_and_tokens.x, capacity_and_window.x, \
        capacity_and_window.y                                                                      \
  }

// As one token sees it.
struct Shape {
  Run run;
  long token;
  device const int* pages;
  int slots;
  int page_count;  // Of each slot. 0 if positions are places.
  int heads;
  int key_heads;
  int size;
  int capacity;
  int window;

  bool fits() const {
    const long context = page_count > 0 ? page_count * kPage : capacity;
    return run.slot >= 0 && run.slot < slots && run.has(token) && run.position >= 0 &&
           run.position <= context - run.tokens;
  }
  int own_position() const { return static_cast<int>(run.position + token - run.first_token); }
  int place_of(int position) const {
    if (page_count == 0) return position;
    const int page = pages[run.slot * page_count + position / kPage];
    return min(max(page, 0), capacity / kPage - 1) * kPage + position % kPage;
  }
  long query_at(int head) const { return (token * heads + head) * size; }
  long value_at(long key_head, int position) const {
    return (key_head * capacity + place_of(position)) * size;
  }
  long key_at(long key_head, int position) const {
    return value_at(key_head, position - position % kKeyBlock) + position % kKeyBlock;
  }
};

// A SIMD group for each query, key and value of each token. Queries go to scratch, and the others
// to the caches.
kernel void rotate_heads(device const void* qkv, device const float* angles,
                         device const void* query_norm, device const void* key_norm,
                         device float* queries, device half* keys, device half* values,
                         constant ulong& dtypes, constant float& eps, constant float& key_scale,
                         constant float& value_scale, constant int2& columns_and_pairs,
                         constant uint& norms_values, OPKILN_SHAPE_PARAMETERS,
                         uint2 group [[threadgroup_position_in_grid]],
                         uint lane [[thread_index_in_simdgroup]]) {
  const Shape shape = OPKILN_SHAPE;
  if (!shape.fits()) return;
  const int head = group.x;
  const long token = group.y;
  const int position = shape.own_position();
  const Floats x = {qkv, dtype_at(dtypes, 0)};
  const long first = token * columns_and_pairs.x + head * shape.size;
  const int key_head = head - shape.heads;
  const bool is_query = key_head < 0;
  const bool is_value = key_head >= shape.key_heads;
  const Floats gains = {is_query ? query_norm : key_norm, dtype_at(dtypes, is_query ? 1 : 2)};
  float scale = 1.0F;
  if (is_value ? norms_values != 0 : gains.exists()) {
    float squares = 0.0F;
    for (int d = lane; d < shape.size; d += tiles::kLanes) squares += x[first + d] * x[first + d];
    scale = precise::rsqrt(simd_sum(squares) / static_cast<float>(shape.size) + eps);
  }
  if (is_value) {
    const long at = shape.value_at(key_head - shape.key_heads, position);
    for (int d = lane; d < shape.size; d += tiles::kLanes) {
      values[at + d] = half(x[first + d] * scale * value_scale);
    }
    return;
  }

  const int pairs = columns_and_pairs.y;
  for (int d = lane; d < shape.size; d += tiles::kLanes) {
    float turned = x[first + d] * (gains.exists() ? gains[d] * scale : 1.0F);
    if (d < 2 * pairs) {
      const int mate = d < pairs ? d + pairs : d - pairs;
      const float other = x[first + mate] * (gains.exists() ? gains[mate] * scale : 1.0F);
      device const float* cosine = angles + 2 * token * pairs + d % pairs;
      turned = turned * cosine[0] + (d < pairs ? -other : other) * cosine[pairs];
    }
    if (is_query) {
      queries[shape.query_at(head) + d] = turned;
    } else {
      keys[shape.key_at(key_head, position) + d * kKeyBlock] = half(turned * key_scale);
    }
  }
}

#define OPKILN_ATTEND_PARAMETERS                                                               \
  device const float *queries, device const half *keys, device const half *values,             \
      device const void *sinks, device void *y, constant ulong &dtypes, constant float &scale, \
      constant float &value_scale, constant float &soft_cap, constant float &query_growth,     \
      constant int &growth_period, OPKILN_SHAPE_PARAMETERS

struct Scoring {
  float scale;
  float soft_cap;
  float query_growth;
  int growth_period;

  float factor_at(int position) const {
    if (query_growth == 0.0F) return scale;
    return scale *
           fma(query_growth, precise::log(static_cast<float>(1 + position / growth_period)), 1.0F);
  }
  float capped(float score) const {
    return soft_cap > 0.0F ? soft_cap * precise::tanh(score / soft_cap) : score;
  }
};

// A tile of the tokens of a lone run, from `shape.token`.
struct CachedHead {
  Shape shape;
  Scoring scoring;
  device const float* queries;
  device const half* keys;
  device const half* values;
  WritableFloats y;
  float value_scale;
  float sink_score;
  int head;
  int key_head;
  int rows;
  int depth;
  int width;
  int first;
  int end;

  long result_at(int row, int d) const { return shape.query_at(row * shape.heads + head) + d; }
  float query(int row, int d) const { return queries[result_at(row, d)]; }
  float key(int at, int d) const { return float(keys[shape.key_at(key_head, at) + d * kKeyBlock]); }
  float value(int at, int d) const { return float(values[shape.value_at(key_head, at) + d]); }
  float sink() const { return sink_score; }

  float score(int row, int at, float dot) const {
    const int position = shape.own_position() + row;
    const bool is_seen = at <= position && position - at < shape.window;
    return is_seen ? scoring.capped(dot * scoring.factor_at(position)) : -INFINITY;
  }
  void write(int row, int d, float sum, float total) const {
    y.set(result_at(row, d), end > first ? sum / (total * value_scale) : 0.0F);
  }
};

// For a prompt: a threadgroup for each head, tile of tokens and part of the features.
kernel void attend_tiles(OPKILN_ATTEND_PARAMETERS, uint3 group [[threadgroup_position_in_grid]],
                         uint index [[thread_index_in_threadgroup]]) {
  threadgroup AttentionPanels panels;
  Shape shape = OPKILN_SHAPE;
  shape.token *= kSide;
  const int rows = min(int(kSide), size_and_tokens.y - static_cast<int>(shape.token));
  const bool fits = shape.fits() && shape.run.tokens == size_and_tokens.y;
  const Floats sink = {sinks, dtype_at(dtypes, 3)};
  const int own = group.x;
  const CachedHead head = {shape,
                           {scale, soft_cap, query_growth, growth_period},
                           queries,
                           keys,
                           values,
                           {y, dtype_at(dtypes, 0)},
                           value_scale,
                           sink.exists() ? sink[own] : -INFINITY,
                           own,
                           own / (shape.heads / shape.key_heads),
                           rows,
                           shape.size,
                           shape.size,
                           fits ? max(shape.own_position() - shape.window + 1, 0) : 0,
                           fits ? shape.own_position() + rows : 0};
  attend_tile(panels, head, group.z * tiles::kAttentionFeatures, index);
}

// A threadgroup for each query. Its SIMD groups interleave runs of 32 positions, each with a
// softmax of its own that it rescales as it goes. A lane scores one position, then mixes a few
// features.
kernel void attend(OPKILN_ATTEND_PARAMETERS, uint2 group [[threadgroup_position_in_grid]],
                   uint index [[thread_index_in_threadgroup]]) {
  const int simdgroups = tiles::kVectorSimdgroups;
  threadgroup float weights[simdgroups][tiles::kLanes];
  threadgroup float mixes[simdgroups][kMaxHeadSize];
  threadgroup float peaks[simdgroups];
  threadgroup float totals[simdgroups];
  const Shape shape = OPKILN_SHAPE;
  const WritableFloats results = {y, dtype_at(dtypes, 0)};
  const long query = shape.query_at(group.x);
  if (!shape.fits()) {
    for (int d = index; d < shape.size; d += simdgroups * tiles::kLanes)
      results.set(query + d, 0.0F);
    return;
  }
  const int lane = index % tiles::kLanes;
  const int own = index / tiles::kLanes;
  const int key_head = group.x / (shape.heads / shape.key_heads);
  const int last = shape.own_position();
  const int first = max(last - shape.window + 1, 0);
  const Scoring scoring = {scale, soft_cap, query_growth, growth_period};

  const Floats sink = {sinks, dtype_at(dtypes, 3)};
  const bool has_sink = sink.exists() && own == 0;
  float peak = has_sink ? fmax(sink[group.x], -FLT_MAX) : -FLT_MAX;
  float total = has_sink ? precise::exp(sink[group.x] - peak) : 0.0F;
  float mixed[kFeaturesPerLane] = {};
  for (int base = first - first % tiles::kLanes + own * tiles::kLanes; base <= last;
       base += simdgroups * tiles::kLanes) {
    float score = -INFINITY;
    if (base + lane >= first && base + lane <= last) {
      device const half* key = keys + shape.key_at(key_head, base + lane);
      score = 0.0F;
      for (int d = 0; d < shape.size; ++d) {
        score = fma(queries[query + d], float(key[d * kKeyBlock]), score);
      }
      score = scoring.capped(score * scoring.factor_at(last));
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
      for (int at = max(base, first); at <= min(base + tiles::kLanes - 1, last); ++at) {
        const float value = float(values[shape.value_at(key_head, at) + d]);
        mixed[i] = fma(weights[own][at - base], value, mixed[i]);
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
