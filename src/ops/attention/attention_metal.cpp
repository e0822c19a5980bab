#include <algorithm>

#include "kernels/metal/arguments.h"
#include "ops/attention/attention.h"
#include "ops/attention/rotary_angles.h"

OPKILN_METAL_SHADER(kShader, attention);

namespace opkiln::ops {
namespace {

using metal::Int2;
using metal::listed_runs;

static_assert(kKeyBlock == 16 && kPage == 128 && kMaxHeadSize == 512,
              "attention.metal has its own copies");

constexpr double kWorkPerAngle = 30;
constexpr int64_t kMostLoneTokens = 8;  // An estimate of where a padded tile becomes quicker.

Status rotary_angles(const RotaryAnglesArgs& args, Context& context) {
  const int64_t pairs = args.frequencies.size(0);
  const int64_t count = args.tokens.size(0) * pairs;
  OPKILN_TRY(metal::expect_work(context, kWorkPerAngle * count));
  return metal::launch(context, kShader, "rotary_angles", metal::grid_of(count),
                       {args.position, args.frequencies, args.angles, args.gain, pairs, count,
                        listed_runs(args.position)});
}

// Only ExecuTorch weighs the work, and only there can the host read the position.
double work_of(const AttentionArgs& args, const AttentionShape& shape) {
  const bool is_known = args.position.device == Device::kCpu && args.position.size(0) == 1;
  const int64_t positions =
      is_known ? Runs(args.position, shape.tokens)[0].position + shape.tokens : args.context();
  return 2.0 * args.y.numel() * std::min(positions, shape.window);
}

Status attention(const AttentionArgs& args, Context& context) {
  const AttentionShape shape(args);
  OPKILN_TRY(metal::expect_work(context, args.has_int8_cache() ? 0 : work_of(args, shape)));
  OPKILN_REQUIRE(!args.has_int8_cache(), "key_cache must be float16 on Metal");
  OPKILN_REQUIRE(!args.pages || (args.pages->numel() > 0 && shape.capacity >= kPage),
                 "pages and the cache must each hold a page");
  const Int2 heads(shape.heads, shape.key_heads);
  const Int2 size_and_tokens(shape.size, shape.tokens);
  const Int2 capacity_and_window(shape.capacity, shape.window);
  const Int2 slots_and_pages =
      args.pages ? Int2(args.pages->size(0), args.pages->size(1)) : Int2(1, 0);
  const int64_t listed = listed_runs(args.position);
  const uint64_t dtypes = metal::dtypes_of(args.qkv, args.query_norm, args.key_norm, args.sinks);
  TensorView queries;
  OPKILN_TRY(metal::scratch(context, queries, DType::kFloat32, args.y.numel()));
  if (shape.capacity > 0) {
    OPKILN_TRY(metal::launch(context, kShader, "rotate_heads",
                             {{args.qkv.size(1) / shape.size, shape.tokens}, {tiles::kLanes}},
                             {args.qkv,
                              args.angles,
                              args.query_norm,
                              args.key_norm,
                              queries,
                              args.key_cache,
                              args.value_cache,
                              dtypes,
                              args.eps,
                              args.key_scale,
                              args.value_scale,
                              Int2(args.qkv.size(1), args.angles.size(2)),
                              args.norms_values,
                              args.position,
                              listed,
                              args.pages,
                              slots_and_pages,
                              heads,
                              size_and_tokens,
                              capacity_and_window}));
  }
  const bool has_tiles = listed <= 1 && shape.tokens > kMostLoneTokens;
  const metal::Grid by_tiles = {{shape.heads, ceil_div(shape.tokens, tiles::kAttentionSide),
                                 ceil_div(shape.size, tiles::kAttentionFeatures)},
                                {tiles::kMatrixThreads}};
  const metal::Grid by_tokens = {{shape.heads, shape.tokens},
                                 {tiles::kVectorSimdgroups * tiles::kLanes}};
  return metal::launch(context, kShader, has_tiles ? "attend_tiles" : "attend",
                       has_tiles ? by_tiles : by_tokens,
                       {queries, args.key_cache, args.value_cache, args.sinks, args.y, dtypes,
                        args.scale / args.key_scale, args.value_scale, args.soft_cap.value_or(0),
                        args.query_growth, args.growth_period, args.position, listed, args.pages,
                        slots_and_pages, heads, size_and_tokens, capacity_and_window});
}

}  // namespace

OPKILN_METAL_KERNEL(_rotary_angles, RotaryAnglesArgs, rotary_angles)
OPKILN_METAL_KERNEL(_attention, AttentionArgs, attention)

}  // namespace opkiln::ops
