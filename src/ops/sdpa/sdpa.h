// Attention of any module, where _attention is that of a language model with its cache.
//
// ExecuTorch has no strided views, so each slice or transposition would be a copy. This op reads
// heads where a projection left them, and writes them as the next projection reads them.
#pragma once

#include <cmath>
#include <optional>

#include "opkiln/op.h"

namespace opkiln::ops {

struct SdpaArgs {
  TensorView query;
  TensorView key;
  TensorView value;
  std::optional<TensorView> mask;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_size = 0;
  int64_t value_size = 0;
  double scale = 0;
  bool causal = false;
  int64_t query_start = 0;
  int64_t key_start = 0;
  int64_t value_start = 0;
  bool nan_if_masked = false;
  bool may_round = false;
  TensorView y;

  int64_t batches() const { return query.size(0); }
  int64_t queries() const { return query.size(1); }
  int64_t keys() const { return key.size(-2); }

  // How many of the first keys this query may see.
  int64_t keys_for(int64_t row) const { return causal ? std::min(row + 1, keys()) : keys(); }

  // The result of a query that sees no key.
  float masked_result() const { return nan_if_masked && keys() > 0 ? NAN : 0.0F; }
};

// Where one head's rows lie in a tensor, in elements.
struct HeadRows {
  int64_t first;
  int64_t pitch;

  int64_t operator[](int64_t row) const { return first + row * pitch; }
};

// One head of queries in one sequence, with all that it reads and writes.
struct Head {
  HeadRows query;
  HeadRows key;
  HeadRows value;
  HeadRows y;
  HeadRows mask = {};

  // `index` counts the heads of all sequences.
  Head(const SdpaArgs& args, int64_t index) {
    const int64_t batch = index / args.heads;
    const int64_t head = index % args.heads;
    const int64_t key_head = head / (args.heads / args.key_heads);
    const auto rows_in = [&](const TensorView& tensor, int64_t start, int64_t at, int64_t size) {
      const int64_t width = tensor.size(-1);
      const int64_t matrix = tensor.rank == 3 ? batch : batch * args.key_heads + at;
      const int64_t column = tensor.rank == 3 ? start + at * size : start;
      return HeadRows{matrix * tensor.size(-2) * width + column, width};
    };
    query = rows_in(args.query, args.query_start, head, args.head_size);
    key = rows_in(args.key, args.key_start, key_head, args.head_size);
    value = rows_in(args.value, args.value_start, key_head, args.value_size);
    y = rows_in(args.y, 0, head, args.value_size);
    if (!args.mask) return;
    const int64_t* sizes = args.mask->sizes;
    const int64_t matrix = batch % sizes[0] * sizes[1] + head % sizes[1];
    mask = {matrix * sizes[2] * sizes[3], sizes[2] == 1 ? 0 : sizes[3]};
  }
};

// What an element of the mask adds to a score.
inline float mask_bias(const TensorView& mask, int64_t at) {
  if (mask.dtype != DType::kBool) return load_float(mask.data, mask.dtype, at);
  return mask.as<uint8_t>()[at] != 0 ? 0.0F : -INFINITY;
}

OPKILN_DECLARE_SIMD(Status sdpa(const SdpaArgs& args, Context& context))

}  // namespace opkiln::ops
