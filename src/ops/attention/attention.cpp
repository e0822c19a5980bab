#include "ops/attention/attention.h"

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cmath>

namespace opkiln::ops {
namespace {

constexpr int kMaxHeads = 1024;
constexpr int64_t kMaxPositions = int64_t{1} << 24;  // Beyond it, a float can't tell them apart.

using Head = std::array<double, kMaxHeadSize>;

Status rotary_angles(const RotaryAnglesArgs& args, Context& context) {
  const int64_t pairs = args.frequencies.size(0);
  context.parallel_ranges(args.tokens.size(0) * pairs, 1024, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      write_angle(index, pairs, *args.position.as<int64_t>(), args.frequencies.as<float>(),
                  static_cast<float>(args.gain), args.angles.as<float>());
    }
  });
  return Status::success();
}

Status check_attention(const AttentionArgs& args, Context& /*context*/) {
  const int64_t key_heads = args.key_cache.size(0);
  const int64_t size = args.key_cache.size(2);
  OPKILN_REQUIRE(key_heads > 0 && args.heads % key_heads == 0,
                 "heads must be a multiple of the %" PRId64 " in key_cache, got %" PRId64,
                 key_heads, args.heads);
  OPKILN_REQUIRE(size > 0 && size % 16 == 0 && size <= kMaxHeadSize,
                 "key_cache must have a head size that is a multiple of 16 up to %d, got %" PRId64,
                 kMaxHeadSize, size);
  for (const double scale : {args.query_scale, args.key_scale, args.value_scale}) {
    OPKILN_REQUIRE(scale >= 0x1p-50 && scale <= 0x1p50,
                   "query_scale, key_scale and value_scale must be from 2^-50 to 2^50, got %g",
                   scale);
  }
  const AttentionShape shape(args);
  OPKILN_REQUIRE(shape.capacity <= kMaxPositions,
                 "key_cache can hold at most %" PRId64 " positions", kMaxPositions);
  if (args.position.device != Device::kCpu) return Status::success();
  const int64_t position = *args.position.as<int64_t>();
  OPKILN_REQUIRE(shape.fits(position),
                 "position %" PRId64 " and %" PRId64 " tokens don't fit the context of %" PRId64,
                 position, shape.tokens, shape.capacity);
  return Status::success();
}

Head rotated_head(const AttentionArgs& args, int64_t token, int head,
                  const std::optional<TensorView>& norm) {
  const AttentionShape shape(args);
  Head x{};
  double squares = 0;
  for (int d = 0; d < shape.size; ++d) {
    x[d] = load_float(args.qkv.data, args.qkv.dtype, shape.input_at(token, head) + d);
    squares += x[d] * x[d];
  }
  for (int d = 0; norm && d < shape.size; ++d) {
    x[d] *= load_float(norm->data, norm->dtype, d) / std::sqrt(squares / shape.size + args.eps);
  }
  Head rotated{};
  const int half = shape.size / 2;
  const float* cosines = args.angles.as<float>() + token * shape.size;
  for (int d = 0; d < half; ++d) {
    rotated[d] = x[d] * cosines[d] - x[half + d] * cosines[half + d];
    rotated[half + d] = x[half + d] * cosines[d] + x[d] * cosines[half + d];
  }
  return rotated;
}

Status attention_reference(const AttentionArgs& args, Context& context) {
  const AttentionShape shape(args);
  const int64_t start = *args.position.as<int64_t>();
  auto* keys = args.key_cache.as<Float16>();
  auto* values = args.value_cache.as<Float16>();
  for (int64_t token = 0; token < shape.tokens; ++token) {
    for (int head = 0; head < shape.key_heads; ++head) {
      const Head key = rotated_head(args, token, shape.heads + head, args.key_norm);
      const int64_t value = shape.input_at(token, shape.heads + shape.key_heads + head);
      for (int d = 0; d < shape.size; ++d) {
        keys[shape.key_at(head, start + token) + d * kKeyBlock] =
            Float16(static_cast<float>(key[d] * args.key_scale));
        values[shape.value_at(head, start + token) + d] = Float16(static_cast<float>(
            load_float(args.qkv.data, args.qkv.dtype, value + d) * args.value_scale));
      }
    }
  }
  context.parallel_for(shape.tokens * shape.heads, [&](int64_t index, int /*worker*/) {
    const int64_t last = start + index / shape.heads;
    const auto head = static_cast<int>(index % shape.heads);
    const int key_head = head / shape.group;
    const Head query = rotated_head(args, index / shape.heads, head, args.query_norm);
    const auto score = [&](int64_t position) {
      double sum = 0;
      for (int d = 0; d < shape.size; ++d) {
        sum += query[d] * keys[shape.key_at(key_head, position) + d * kKeyBlock];
      }
      return sum * args.scale / args.key_scale;
    };
    double peak = -HUGE_VAL;
    for (int64_t at = shape.first_visible(last); at <= last; ++at) peak = std::max(peak, score(at));
    Head sum{};
    double total = 0;
    for (int64_t at = shape.first_visible(last); at <= last; ++at) {
      const double weight = std::exp(score(at) - peak);
      total += weight;
      for (int d = 0; d < shape.size; ++d)
        sum[d] += weight * values[shape.value_at(key_head, at) + d];
    }
    for (int d = 0; d < shape.size; ++d) {
      store_float(args.y.data, args.y.dtype, index * shape.size + d,
                  static_cast<float>(sum[d] / total / args.value_scale));
    }
  });
  return Status::success();
}

}  // namespace

OPKILN_OP(_rotary_angles, RotaryAnglesArgs) {
  using Args = RotaryAnglesArgs;
  op.doc("The rotations of a run of tokens, which every layer's attention shares.");
  op.input(&Args::tokens, "tokens", "[T]", DType::kInt64, "Only their number matters.");
  op.input(&Args::position, "position", "[1]", DType::kInt64, "The position of the first token.");
  op.input(&Args::frequencies, "frequencies", "[P]", DType::kFloat32,
           "RoPE's angle for each pair of features, per position.");
  op.scalar(&Args::gain, "gain", "Multiplies every cosine and sine.");
  op.output(&Args::angles, "angles", "[T, 2, P]", DType::kFloat32, "The cosines, then the sines.");
  op.kernel(Device::kCpu, rotary_angles);
}

OPKILN_OP(_attention, AttentionArgs) {
  using Args = AttentionArgs;
  op.doc("Rotates queries and keys, adds the keys and values to a cache, and attends causally.");
  op.input(&Args::qkv, "qkv", "[T, (heads + 2 * G) * D]", kFloats, "Queries, keys, then values.");
  op.input(&Args::angles, "angles", "[T, 2, D / 2]", DType::kFloat32, "From _rotary_angles.");
  op.input(&Args::position, "position", "[1]", DType::kInt64,
           "The position of the first token. Past the cache it is an error, or zeros on a GPU.");
  op.mutated(&Args::key_cache, "key_cache", "[G, B, D, 16]", DType::kFloat16,
             "Keys, in blocks of 16 positions. What no call has written is never used.");
  op.mutated(&Args::value_cache, "value_cache", "[G, 16 * B, D]", DType::kFloat16, "Values.");
  op.scalar(&Args::heads, "heads", "How many queries a token has.").range(1, kMaxHeads);
  op.scalar(&Args::scale, "scale", "Multiplies the scores.");
  op.scalar(&Args::window, "window",
            "How many positions a token sees, its own included, if not all.")
      .range(1, INT32_MAX)
      .defaults_to("None");
  op.input(&Args::query_norm, "query_norm", "[D]", kFloats,
           "The gains of an RMS norm of each query.")
      .defaults_to("None");
  op.input(&Args::key_norm, "key_norm", "[D]", kFloats, "The same for each key.")
      .defaults_to("None");
  op.scalar(&Args::eps, "eps", "Added to those norms' mean squares.").defaults_to("0.0");
  op.scalar(&Args::query_scale, "query_scale", "As key_scale, where a GPU rounds the queries.")
      .defaults_to("1.0");
  op.scalar(&Args::key_scale, "key_scale",
            "The cache holds the keys times this, a power of two that brings them into float16's "
            "range.")
      .defaults_to("1.0");
  op.scalar(&Args::value_scale, "value_scale", "The same for the values.").defaults_to("1.0");
  op.output(&Args::y, "y", "[T, heads * D]", dtype_of("qkv"), "Each query's mix of values.");
  op.check(check_attention);
  op.kernel(Device::kCpu, attention_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(attention));
}

}  // namespace opkiln::ops
