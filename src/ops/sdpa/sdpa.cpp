#include "ops/sdpa/sdpa.h"

#include <algorithm>
#include <cinttypes>

namespace opkiln::ops {
namespace {

constexpr int64_t kMostHeads = 1 << 16;
constexpr int64_t kLargestHead = 1 << 16;
constexpr int64_t kLastColumn = int64_t{1} << 32;

Status check_width(const char* name, const TensorView& tensor, int64_t start, int64_t heads,
                   int64_t size) {
  const int64_t needed = start + (tensor.rank == 3 ? heads : 1) * size;
  OPKILN_REQUIRE(tensor.size(-1) >= needed,
                 "%s must have at least %" PRId64 " columns for its heads, got %" PRId64, name,
                 needed, tensor.size(-1));
  return Status::success();
}

Status check_sdpa(const SdpaArgs& args, Context& /*context*/) {
  OPKILN_REQUIRE(args.heads % args.key_heads == 0,
                 "heads must be a multiple of key_heads, got %" PRId64 " and %" PRId64, args.heads,
                 args.key_heads);
  const TensorView& key = args.key;
  OPKILN_REQUIRE((key.rank == 3 || (key.rank == 4 && key.size(1) == args.key_heads)) &&
                     key.size(0) == args.batches(),
                 "key must have shape [B, S, KW] or [B, key_heads, S, KW], with the B of query");
  OPKILN_TRY(check_width("query", args.query, args.query_start, args.heads, args.head_size));
  OPKILN_TRY(check_width("key", key, args.key_start, args.key_heads, args.head_size));
  OPKILN_TRY(check_width("value", args.value, args.value_start, args.key_heads, args.value_size));
  const int64_t whole[] = {args.batches(), args.heads, args.queries()};
  for (int dim = 0; args.mask && dim < 3; ++dim) {
    const int64_t size = args.mask->size(dim);
    OPKILN_REQUIRE(size == 1 || size == whole[dim],
                   "dimension %d of mask must be 1 or %" PRId64 ", got %" PRId64, dim, whole[dim],
                   size);
  }
  return Status::success();
}

void attend(const SdpaArgs& args, const Head& head, int64_t row, double* weights) {
  const DType dtype = args.query.dtype;
  const int64_t keys = args.keys_for(row);
  double most = -INFINITY;
  for (int64_t at = 0; at < keys; ++at) {
    double dot = 0;
    for (int64_t d = 0; d < args.head_size; ++d) {
      dot += static_cast<double>(load_float(args.query.data, dtype, head.query[row] + d)) *
             load_float(args.key.data, dtype, head.key[at] + d);
    }
    // In float, where a mask of the lowest value absorbs the score.
    const float bias = args.mask ? mask_bias(*args.mask, head.mask[row] + at) : 0;
    weights[at] = bias == -INFINITY ? bias : static_cast<float>(dot * args.scale) + bias;
    most = std::max(most, weights[at]);
  }
  double total = 0;
  for (int64_t at = 0; at < keys; ++at) {
    weights[at] = std::exp(weights[at] - (most == -INFINITY ? 0 : most));
    total += weights[at];
  }
  for (int64_t d = 0; d < args.value_size; ++d) {
    double sum = 0;
    for (int64_t at = 0; at < keys; ++at) {
      sum += weights[at] * load_float(args.value.data, dtype, head.value[at] + d);
    }
    store_float(args.y.data, dtype, head.y[row] + d,
                total == 0 ? args.masked_result() : static_cast<float>(sum / total));
  }
}

Status sdpa_reference(const SdpaArgs& args, Context& context) {
  double* weights = nullptr;
  OPKILN_TRY(context.scratch(weights, context.threads() * args.keys()));
  const int64_t queries = args.queries();
  context.parallel_for(args.batches() * args.heads * queries, [&](int64_t task, int worker) {
    attend(args, Head(args, task / queries), task % queries, weights + worker * args.keys());
  });
  return Status::success();
}

}  // namespace

OPKILN_OP(_sdpa, SdpaArgs) {
  op.doc("Scaled dot-product attention: softmax(query key^T * scale + mask) value, by heads.");
  op.input(&SdpaArgs::query, "query", "[B, L, QW]", kFloats, "Each token's heads, side by side.");
  op.input(&SdpaArgs::key, "key", "[..., S, KW]", dtype_of("query"),
           "[B, S, KW] with the heads side by side, or [B, key_heads, S, KW].");
  op.input(&SdpaArgs::value, "value", "[..., S, VW]", dtype_of("query"), "Laid out as key is.");
  op.input(&SdpaArgs::mask, "mask", "[MB, MH, ML, S]", kFloats | DType::kBool,
           "Added to the scores, or true where a query may see a key. A size of 1 is broadcast.");
  op.scalar(&SdpaArgs::heads, "heads", "Those of the queries.").range(1, kMostHeads);
  op.scalar(&SdpaArgs::key_heads, "key_heads", "Each serves a run of the queries' heads.")
      .range(1, kMostHeads);
  op.scalar(&SdpaArgs::head_size, "head_size", "The features of a query or key.")
      .range(1, kLargestHead);
  op.scalar(&SdpaArgs::value_size, "value_size", "The features of a value.").range(1, kLargestHead);
  op.scalar(&SdpaArgs::scale, "scale", "The factor of the dot products.");
  op.scalar(&SdpaArgs::causal, "causal", "Whether query i sees only keys 0 to i.");
  op.scalar(&SdpaArgs::query_start, "query_start", "The column of query's first head.")
      .range(0, kLastColumn);
  op.scalar(&SdpaArgs::key_start, "key_start", "That of key's.").range(0, kLastColumn);
  op.scalar(&SdpaArgs::value_start, "value_start", "That of value's.").range(0, kLastColumn);
  op.scalar(&SdpaArgs::nan_if_masked, "nan_if_masked",
            "Whether a query that sees no key gives NaN, as softmax does, and not zeros.");
  op.scalar(&SdpaArgs::may_round, "may_round",
            "Whether the operands of both products may be rounded to bfloat16, as AMX needs.")
      .defaults_to("False");
  op.output(&SdpaArgs::y, "y", "[B, L, heads * value_size]", dtype_of("query"),
            "Each token's heads, side by side.");
  op.check(check_sdpa);
  op.kernel(Device::kCpu, sdpa_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(sdpa));
}

}  // namespace opkiln::ops
