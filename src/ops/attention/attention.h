#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <optional>
#include <type_traits>

#include "opkiln/op.h"
#include "ops/runs.h"

namespace opkiln::ops {

// Keys are stored in blocks of this many positions, a position in each lane, so that their scores
// need no sum across lanes.
inline constexpr int kKeyBlock = 16;
inline constexpr int kMaxHeadSize = 512;
inline constexpr int kPage = 128;  // Positions.

// In an int8 cache, each key and value has a float32 scale, in this many more features. Those of a
// block of keys lie side by side.
template <class Cell>
inline constexpr bool kHasScales = std::is_same_v<Cell, int8_t>;
template <class Cell>
inline constexpr int kScaleCells = kHasScales<Cell> ? sizeof(float) : 0;

OPKILN_ALWAYS_INLINE float load_scale(const int8_t* cells) {
  float scale = 0;
  std::memcpy(&scale, cells, sizeof(scale));
  return scale;
}

// Writes `size` codes, `stride` apart, and their scale, which is NaN unless all of `x` is finite.
OPKILN_ALWAYS_INLINE void round_to_int8(const float* x, int size, int8_t* codes, int64_t stride,
                                        int8_t* scale) {
  float most = 0;
  bool is_finite = true;
  for (int d = 0; d < size; ++d) {
    most = std::max(most, std::abs(x[d]));
    is_finite &= std::abs(x[d]) <= FLT_MAX;
  }
  const float step = is_finite ? std::max(most / 127, FLT_MIN) : NAN;
  for (int d = 0; d < size; ++d) {
    codes[d * stride] = static_cast<int8_t>(is_finite ? std::nearbyint(x[d] / step) : 0);
  }
  std::memcpy(scale, &step, sizeof(step));
}

struct AttentionArgs {
  TensorView qkv;
  TensorView angles;
  TensorView position;
  TensorView key_cache;
  TensorView value_cache;
  int64_t heads = 0;
  double scale = 1;
  std::optional<int64_t> window;
  std::optional<TensorView> query_norm;
  std::optional<TensorView> key_norm;
  double eps = 0;
  double query_scale = 1;
  double key_scale = 1;
  double value_scale = 1;
  std::optional<TensorView> pages;
  std::optional<TensorView> sinks;
  std::optional<double> soft_cap;
  bool norms_values = false;
  bool only_reads = false;
  double query_growth = 0;
  int64_t growth_period = 1;
  TensorView y;

  bool has_int8_cache() const { return key_cache.dtype == DType::kInt8; }
  int64_t head_size() const {
    return key_cache.size(2) - (has_int8_cache() ? kScaleCells<int8_t> : 0);
  }
  // The most positions of one sequence.
  int64_t context() const { return pages ? pages->size(1) * kPage : value_cache.size(1); }
  double query_gain(int64_t at) const {
    const int64_t periods = at / growth_period;
    return query_growth == 0 ? 1 : 1 + query_growth * std::log1p(static_cast<double>(periods));
  }
};

// Where in the cache a sequence's positions lie.
class Places {
 public:
  Places(const AttentionArgs& args, int64_t slot)
      : pages_(args.pages ? args.pages->as<int32_t>() + slot * args.pages->size(1) : nullptr) {}

  int64_t operator()(int64_t position) const {
    return pages_ == nullptr ? position
                             : int64_t{pages_[position / kPage]} * kPage + position % kPage;
  }

  // The positions from `position` up to the result, which is at most `end`, follow each other.
  int64_t adjacent_until(int64_t position, int64_t end) const {
    if (pages_ == nullptr) return end;
    int64_t page = position / kPage + 1;
    while (page * kPage < end && pages_[page] - 1 == pages_[page - 1]) ++page;
    return std::min(page * kPage, end);
  }

 private:
  const int32_t* pages_;
};

// One call's sizes and where things lie. A row is one query head of one token; the rows that share
// a key head are numbered together, token by token.
struct AttentionShape {
  int64_t tokens;
  int64_t capacity;
  int64_t window;
  int heads;
  int key_heads;
  int group;
  int size;
  int pitch;  // The cells of a cached key or value.

  explicit AttentionShape(const AttentionArgs& args)
      : tokens(args.qkv.size(0)),
        capacity(args.value_cache.size(1)),
        window(args.window.value_or(args.context())),
        heads(static_cast<int>(args.heads)),
        key_heads(static_cast<int>(args.key_cache.size(0))),
        group(heads / key_heads),
        size(static_cast<int>(args.head_size())),
        pitch(static_cast<int>(args.key_cache.size(2))) {}

  int64_t rows() const { return tokens * group; }

  // `head` counts the queries, then the keys, then the values.
  int64_t input_at(int64_t token, int head) const {
    return (token * (heads + 2 * key_heads) + head) * size;
  }
  // Its features are kKeyBlock apart.
  OPKILN_HOST_DEVICE int64_t key_at(int key_head, int64_t place) const {
    return value_at(key_head, place - place % kKeyBlock) + place % kKeyBlock;
  }
  OPKILN_HOST_DEVICE int64_t value_at(int key_head, int64_t place) const {
    return (key_head * capacity + place) * pitch;
  }
  OPKILN_HOST_DEVICE int64_t key_scale_at(int key_head, int64_t place) const {
    const int64_t lane = place % kKeyBlock;
    return value_at(key_head, place - lane) + int64_t{size} * kKeyBlock +
           lane * kScaleCells<int8_t>;
  }
  int64_t first_visible(int64_t position) const {
    return position < window ? 0 : position - window + 1;
  }
};

OPKILN_DECLARE_SIMD(Status attention(const AttentionArgs& args, Context& context))

}  // namespace opkiln::ops
