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

Status check_places(const AttentionArgs& args, const AttentionShape& shape, const Run& run) {
  OPKILN_REQUIRE(run.position <= args.context() - run.tokens,
                 "position %" PRId64 " and %" PRId64 " tokens don't fit the context of %" PRId64,
                 run.position, run.tokens, args.context());
  if (!args.pages || run.tokens == 0) return Status::success();
  const Places places(args, run.slot);
  for (int64_t at = shape.first_visible(run.position) / kPage * kPage;
       at < run.position + run.tokens; at += kPage) {
    OPKILN_REQUIRE(places(at) >= 0 && places(at) + kPage <= shape.capacity,
                   "pages has no page of the cache for position %" PRId64 " of slot %" PRId64, at,
                   run.slot);
  }
  return Status::success();
}

Status check_attention(const AttentionArgs& args, Context& /*context*/) {
  const int64_t key_heads = args.key_cache.size(0);
  const int64_t size = args.head_size();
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
  OPKILN_REQUIRE(!args.soft_cap || (*args.soft_cap >= 0x1p-50 && *args.soft_cap <= 0x1p50),
                 "soft_cap must be from 2^-50 to 2^50, got %g", *args.soft_cap);
  const int64_t columns = (args.heads + (args.only_reads ? 0 : 2 * key_heads)) * size;
  OPKILN_REQUIRE(args.qkv.size(1) == columns, "qkv must have %" PRId64 " columns, got %" PRId64,
                 columns, args.qkv.size(1));
  OPKILN_REQUIRE(2 * args.angles.size(2) <= size,
                 "angles has %" PRId64 " pairs, for heads of %" PRId64, args.angles.size(2), size);
  OPKILN_REQUIRE(args.context() <= kMaxPositions,
                 "a sequence can have at most %" PRId64 " positions", kMaxPositions);
  const AttentionShape shape(args);
  OPKILN_TRY(check_runs(args.position, shape.tokens, args.pages ? args.pages->size(0) : 1));
  if (args.position.device != Device::kCpu) return Status::success();
  for (const Run& run : Runs(args.position, shape.tokens)) {
    OPKILN_TRY(check_places(args, shape, run));
  }
  return Status::success();
}

// One token of a step, computed plainly.
class Token {
 public:
  Token(const AttentionArgs& args, int64_t row, int64_t slot, int64_t position)
      : args_(args), shape_(args), places_(args, slot), row_(row), position_(position) {}

  void append(int key_head) const {
    const Head key = rotated(shape_.heads + key_head, args_.key_norm);
    const Head value = load(shape_.heads + shape_.key_heads + key_head, args_.norms_values);
    std::array<float, kMaxHeadSize> keys{};
    std::array<float, kMaxHeadSize> values{};
    for (int d = 0; d < shape_.size; ++d) {
      keys[d] = static_cast<float>(key[d] * args_.key_scale);
      values[d] = static_cast<float>(value[d] * args_.value_scale);
    }
    const int64_t place = places_(position_);
    const int64_t first_key = shape_.key_at(key_head, place);
    const int64_t first_value = shape_.value_at(key_head, place);
    if (args_.has_int8_cache()) {
      auto* cells = args_.key_cache.as<int8_t>();
      round_to_int8(keys.data(), shape_.size, cells + first_key, kKeyBlock,
                    cells + shape_.key_scale_at(key_head, place));
      cells = args_.value_cache.as<int8_t>() + first_value;
      return round_to_int8(values.data(), shape_.size, cells, 1, cells + shape_.size);
    }
    for (int64_t d = 0; d < shape_.size; ++d) {
      args_.key_cache.as<Float16>()[first_key + d * kKeyBlock] = Float16(keys[d]);
      args_.value_cache.as<Float16>()[first_value + d] = Float16(values[d]);
    }
  }

  void attend(int head) const {
    const int key_head = head / shape_.group;
    const Head query = rotated(head, args_.query_norm);
    const auto score = [&](int64_t at) {
      double sum = 0;
      for (int d = 0; d < shape_.size; ++d) sum += query[d] * key_at(key_head, at, d);
      sum *= args_.scale * args_.query_gain(position_) / args_.key_scale;
      return args_.soft_cap ? *args_.soft_cap * std::tanh(sum / *args_.soft_cap) : sum;
    };
    const double sink = args_.sinks ? args_.sinks->as<float>()[head] : -HUGE_VAL;
    const int64_t first = shape_.first_visible(position_);
    double peak = sink;
    for (int64_t at = first; at <= position_; ++at) peak = std::max(peak, score(at));
    Head sum{};
    double total = std::exp(sink - peak);
    for (int64_t at = first; at <= position_; ++at) {
      const double weight = std::exp(score(at) - peak);
      total += weight;
      for (int d = 0; d < shape_.size; ++d) sum[d] += weight * value_at(key_head, at, d);
    }
    for (int d = 0; d < shape_.size; ++d) {
      store_float(args_.y.data, args_.y.dtype, (row_ * shape_.heads + head) * shape_.size + d,
                  static_cast<float>(sum[d] / total / args_.value_scale));
    }
  }

 private:
  static double cached(const TensorView& cache, int64_t at, int64_t scale_at) {
    if (cache.dtype != DType::kInt8) return cache.as<Float16>()[at];
    return static_cast<double>(cache.as<int8_t>()[at]) * load_scale(cache.as<int8_t>() + scale_at);
  }
  double key_at(int key_head, int64_t at, int64_t d) const {
    return cached(args_.key_cache, shape_.key_at(key_head, places_(at)) + d * kKeyBlock,
                  shape_.key_scale_at(key_head, places_(at)));
  }
  double value_at(int key_head, int64_t at, int d) const {
    const int64_t first = shape_.value_at(key_head, places_(at));
    return cached(args_.value_cache, first + d, first + shape_.size);
  }

  Head load(int head, bool normalizes) const {
    const int64_t first = row_ * args_.qkv.size(1) + shape_.input_at(0, head);
    Head x{};
    double squares = 0;
    for (int d = 0; d < shape_.size; ++d) {
      x[d] = load_float(args_.qkv.data, args_.qkv.dtype, first + d);
      squares += x[d] * x[d];
    }
    for (int d = 0; normalizes && d < shape_.size; ++d) {
      x[d] /= std::sqrt(squares / shape_.size + args_.eps);
    }
    return x;
  }

  Head rotated(int head, const std::optional<TensorView>& norm) const {
    Head x = load(head, norm.has_value());
    for (int d = 0; norm && d < shape_.size; ++d) x[d] *= load_float(norm->data, norm->dtype, d);
    Head result = x;
    const int64_t pairs = args_.angles.size(2);
    const float* cosines = args_.angles.as<float>() + 2 * row_ * pairs;
    for (int d = 0; d < pairs; ++d) {
      result[d] = x[d] * cosines[d] - x[pairs + d] * cosines[pairs + d];
      result[pairs + d] = x[pairs + d] * cosines[d] + x[d] * cosines[pairs + d];
    }
    return result;
  }

  const AttentionArgs& args_;
  const AttentionShape shape_;
  const Places places_;
  const int64_t row_;
  const int64_t position_;
};

Status attention_reference(const AttentionArgs& args, Context& context) {
  const AttentionShape shape(args);
  int64_t row = 0;
  for (const Run& run : Runs(args.position, shape.tokens)) {
    const auto token = [&](int64_t at) {
      return Token(args, row + at, run.slot, run.position + at);
    };
    for (int64_t index = 0; !args.only_reads && index < run.tokens * shape.key_heads; ++index) {
      token(index / shape.key_heads).append(static_cast<int>(index % shape.key_heads));
    }
    context.parallel_for(run.tokens * shape.heads, [&](int64_t index, int /*worker*/) {
      token(index / shape.heads).attend(static_cast<int>(index % shape.heads));
    });
    row += run.tokens;
  }
  return Status::success();
}

}  // namespace

OPKILN_OP(_attention, AttentionArgs) {
  using Args = AttentionArgs;
  op.doc("Rotates queries and keys, adds the keys and values to a cache, and attends causally.");
  op.input(&Args::qkv, "qkv", "[T, C]", kFloats, "Queries, then G keys, then G values.");
  op.input(&Args::angles, "angles", "[T, 2, P]", DType::kFloat32,
           "From _rotary_angles. They turn the first 2 P features of a head.");
  op.input(&Args::position, "position", "[...]", DType::kInt64, kRunsDoc);
  op.mutated(&Args::key_cache, "key_cache", "[G, B, D, 16]", DType::kFloat16 | DType::kInt8,
             "Keys, in blocks of 16 positions. What no call has written is never used. "
             "A position past its end is an error, or gives zeros on a GPU. In int8, which Metal "
             "doesn't take, D is a head size and 4 more, for a scale.");
  op.mutated(&Args::value_cache, "value_cache", "[G, 16 * B, D]", dtype_of("key_cache"), "Values.");
  op.scalar(&Args::heads, "heads", "How many queries a token has.").range(1, kMaxHeads);
  op.scalar(&Args::scale, "scale", "Multiplies the scores.");
  op.scalar(&Args::window, "window",
            "How many positions a token sees, its own included, if not all.")
      .range(1, INT32_MAX)
      .defaults_to("None");
  op.input(&Args::query_norm, "query_norm", "[D / 16 * 16]", kFloats,
           "The gains of an RMS norm of each query.")
      .defaults_to("None");
  op.input(&Args::key_norm, "key_norm", "[D / 16 * 16]", kFloats, "The same for each key.")
      .defaults_to("None");
  op.scalar(&Args::eps, "eps", "Added to those norms' mean squares.").defaults_to("0.0");
  op.scalar(&Args::query_scale, "query_scale", "As key_scale, where a GPU rounds the queries.")
      .defaults_to("1.0");
  op.scalar(&Args::key_scale, "key_scale",
            "The cache holds the keys times this, a power of two that brings them into float16's "
            "range.")
      .defaults_to("1.0");
  op.scalar(&Args::value_scale, "value_scale", "The same for the values.").defaults_to("1.0");
  op.input(&Args::pages, "pages", "[S, W]", DType::kInt32,
           "For each slot, the cache's page for each 128 positions. Only those seen are read.")
      .defaults_to("None");
  op.input(&Args::sinks, "sinks", "[heads]", DType::kFloat32,
           "For each query, one more score, whose value is zero.")
      .defaults_to("None");
  op.scalar(&Args::soft_cap, "soft_cap", "A score s becomes soft_cap * tanh(s / soft_cap).")
      .defaults_to("None");
  op.scalar(&Args::norms_values, "norms_values", "Each value gets an RMS norm with no gains.")
      .defaults_to("False");
  op.scalar(&Args::only_reads, "only_reads", "qkv has only queries: another layer fills the cache.")
      .defaults_to("False");
  op.scalar(&Args::query_growth, "query_growth",
            "A query is multiplied by 1 + query_growth * log(1 + position // growth_period).")
      .defaults_to("0.0");
  op.scalar(&Args::growth_period, "growth_period", "See query_growth.")
      .range(1, INT32_MAX)
      .defaults_to("1");
  op.output(&Args::y, "y", "[T, heads * (D / 16 * 16)]", dtype_of("qkv"),
            "Each query's mix of values.");
  op.check(check_attention);
  op.kernel(Device::kCpu, attention_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(attention));
}

}  // namespace opkiln::ops
