#pragma once

#include <cmath>
#include <cstdint>
#include <optional>

#include "opkiln/op.h"

namespace opkiln::ops {

// Keys are stored in blocks of this many positions, a position in each lane, so that their scores
// need no sum across lanes.
inline constexpr int kKeyBlock = 16;
inline constexpr int kMaxHeadSize = 256;

struct RotaryAnglesArgs {
  TensorView tokens;
  TensorView position;
  TensorView frequencies;
  double gain = 1;
  TensorView angles;
};

// Sets the cosine and sine of pair `index % pairs` of token `index / pairs`.
OPKILN_HOST_DEVICE inline void write_angle(int64_t index, int64_t pairs, int64_t position,
                                           const float* frequencies, float gain, float* angles) {
  const int64_t token = index / pairs;
  // The product is rounded to float, as transformers rounds it.
  const float angle =
      (static_cast<float>(position) + static_cast<float>(token)) * frequencies[index % pairs];
  angles[index + token * pairs] = cosf(angle) * gain;
  angles[index + (token + 1) * pairs] = sinf(angle) * gain;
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
  TensorView y;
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

  explicit AttentionShape(const AttentionArgs& args)
      : tokens(args.qkv.size(0)),
        capacity(args.value_cache.size(1)),
        window(args.window.value_or(capacity)),
        heads(static_cast<int>(args.heads)),
        key_heads(static_cast<int>(args.key_cache.size(0))),
        group(heads / key_heads),
        size(static_cast<int>(args.key_cache.size(2))) {}

  OPKILN_HOST_DEVICE int64_t rows() const { return tokens * group; }

  // `head` counts the queries, then the keys, then the values.
  OPKILN_HOST_DEVICE int64_t input_at(int64_t token, int head) const {
    return (token * (heads + 2 * key_heads) + head) * size;
  }
  OPKILN_HOST_DEVICE int64_t output_at(int key_head, int64_t row) const {
    return (row / group * heads + key_head * group + row % group) * size;
  }
  OPKILN_HOST_DEVICE int64_t query_at(int64_t token, int head) const {
    return (head / group * rows() + token * group + head % group) * size;
  }
  // Its features are kKeyBlock apart.
  OPKILN_HOST_DEVICE int64_t key_at(int key_head, int64_t position) const {
    return value_at(key_head, position - position % kKeyBlock) + position % kKeyBlock;
  }
  OPKILN_HOST_DEVICE int64_t value_at(int key_head, int64_t position) const {
    return (key_head * capacity + position) * size;
  }
  OPKILN_HOST_DEVICE int64_t first_visible(int64_t position) const {
    return position < window ? 0 : position - window + 1;
  }
  OPKILN_HOST_DEVICE bool fits(int64_t position) const {
    return position >= 0 && position <= capacity - tokens;
  }
};

OPKILN_DECLARE_SIMD(Status attention(const AttentionArgs& args, Context& context))

}  // namespace opkiln::ops
