// One query, key or value on its way from qkv: its norm, its rotation, and its place in the cache.
#pragma once

#include <cfloat>

#include "ops/attention/problem.cuh"

namespace opkiln::ops::attend {

enum class Role { kQuery, kKey, kValue };

template <int Size>
inline constexpr int kMostAdjacent = Size / 2 / kWarpSize;

// A warp holds a head of up to Size features, as pairs: first those that RoPE turns together, then
// the other features. A lane has them in groups of Adjacent, which must divide the number that
// turn. Roundings are spelled out, since two blocks may write the same key, and must agree.
template <int Size, int Adjacent>
class Head {
 public:
  // Reads nothing yet. `head` counts within the role.
  __device__ Head(const Problem& problem, int token, Role role, int head) : role_(role) {
    const AttentionShape& shape = problem.shape;
    const int columns = shape.heads + (problem.only_reads ? 0 : 2 * shape.key_heads);
    if (role != Role::kQuery) head += shape.heads + (role == Role::kKey ? 0 : shape.key_heads);
    input_ = problem.qkv.from((int64_t{token} * columns + head) * shape.size);
    gains_ = role == Role::kQuery ? problem.query_norm
             : role == Role::kKey ? problem.key_norm
                                  : Floats{};
    cosines_ = problem.angles + int64_t{token} * 2 * problem.pairs;
  }

  __device__ void prefetch_gains(const Problem& problem) const {
    if (gains_.data) prefetch_line(gains_.from(min(32 * lane(), problem.shape.size - 1)).data);
  }

  // Waits for nothing.
  __device__ void load(const Problem& problem) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int pair = min(pair_of(group), problem.shape.size / 2 - Adjacent);
      const int2 d = features_of(problem, pair);
      Group& own = groups_[group];
      own = {};
      input_.load_bits(d, own.inputs);
      if (gains_.data) gains_.load_bits(d, own.gains);
      if (pair >= problem.pairs) continue;
#pragma unroll
      for (int i = 0; i < Adjacent; ++i) {
        own.angles[i] = {(cosines_ + pair)[i], (cosines_ + pair + problem.pairs)[i]};
      }
    }
  }

  __device__ void rotate(const Problem& problem) {
    const int size = problem.shape.size;
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      x_[i] = input_.widen(groups_[i / Adjacent].inputs[i % Adjacent]);
    float scale = role_ == Role::kQuery ? problem.query_scale
                  : role_ == Role::kKey ? problem.key_scale
                                        : problem.value_scale;
    if (role_ == Role::kValue ? problem.norms_values : gains_.data != nullptr) {
      float squares = 0;
      each(problem, [&](int /*d*/, float x) { squares = fmaf(x, x, squares); });
      scale *= rsqrtf(fmaf(warp_sum(squares), __fdividef(1, size), problem.eps));
#pragma unroll
      for (int i = 0; i < kPairs && role_ != Role::kValue; ++i) {
        const float2 gains = gains_.widen(groups_[i / Adjacent].gains[i % Adjacent]);
        x_[i] = {x_[i].x * gains.x, x_[i].y * gains.y};
      }
    }
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      float2 x = x_[i];
      const auto [cosine, sine] = groups_[i / Adjacent].angles[i % Adjacent];
      if (role_ != Role::kValue && pair_of(i / Adjacent) < problem.pairs) {
        x = {fmaf(x.x, cosine, -x.y * sine), fmaf(x.y, cosine, x.x * sine)};
      }
      x_[i] = {x.x * scale, x.y * scale};
    }
  }

  // Calls body(feature, value) for this lane's.
  template <class Body>
  __device__ void each(const Problem& problem, const Body& body) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (pair_of(group) >= problem.shape.size / 2) break;
      const int2 d = features_of(problem, pair_of(group));
#pragma unroll
      for (int i = 0; i < Adjacent; ++i) {
        body(d.x + i, x_[group * Adjacent + i].x);
        body(d.y + i, x_[group * Adjacent + i].y);
      }
    }
  }

  // To what a cache of Cell holds.
  template <class Cell>
  __device__ void round(const Problem& problem) {
    if constexpr (kHasScales<Cell>) {
      step_ = int8_step(problem);
      each(problem,
           [&](int /*d*/, float& x) { x = static_cast<float>(__float2int_rn(x / step_)); });
    } else {
      each(problem, [&](int /*d*/, float& x) { x = Cell(x); });
    }
  }

  // Once it is rounded, each() gives cells, which stand for this much.
  __device__ float step() const { return step_; }

  // Writes what is rounded, unless the place is kNowhere.
  template <class Cell>
  __device__ void append(const Problem& problem, int key_head, int place) {
    if (place == kNowhere) return;
    const AttentionShape& shape = problem.shape;
    const bool is_key = role_ == Role::kKey;
    Cell* cache = static_cast<Cell*>(is_key ? problem.keys : problem.values);
    Cell* first =
        cache + (is_key ? shape.key_at(key_head, place) : shape.value_at(key_head, place));
    each(problem, [&](int d, float x) { first[is_key ? d * kKeyBlock : d] = Cell(x); });
    if constexpr (kHasScales<Cell>) {
      Cell* scale = is_key ? cache + shape.key_scale_at(key_head, place) : first + shape.size;
      if (lane() < kScaleCells<Cell>) scale[lane()] = Cell(__float_as_uint(step_) >> 8 * lane());
    }
  }

 private:
  static constexpr int kPairs = kMostAdjacent<Size>;
  static constexpr int kGroups = kPairs / Adjacent;

  struct Group {
    uint2 inputs[Adjacent];
    uint2 gains[Adjacent];
    float2 angles[Adjacent];
  };

  __device__ static int pair_of(int group) { return (group * kWarpSize + lane()) * Adjacent; }
  __device__ static int2 features_of(const Problem& problem, int pair) {
    return pair < problem.pairs ? int2{pair, problem.pairs + pair}
                                : int2{problem.pairs + pair, problem.shape.size / 2 + pair};
  }

  // As round_to_int8 finds it. As integers, magnitudes keep their order, and NaN is the greatest.
  __device__ float int8_step(const Problem& problem) {
    uint32_t bits = 0;
    each(problem, [&](int /*d*/, float x) { bits = max(bits, __float_as_uint(fabsf(x))); });
    const float most = __uint_as_float(__reduce_max_sync(kAllLanes, bits));
    return most <= FLT_MAX ? fmaxf(most / 127, FLT_MIN) : NAN;
  }

  Role role_;
  Floats input_;
  Floats gains_;
  const float* cosines_;
  Group groups_[kGroups];
  float2 x_[kPairs];
  float step_ = 1;
};

}  // namespace opkiln::ops::attend
