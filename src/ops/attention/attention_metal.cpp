#include <algorithm>

#include "kernels/metal/arguments.h"
#include "ops/attention/attention.h"

OPKILN_METAL_SHADER(kShader, attention);

namespace opkiln::ops {
namespace {

using metal::Int2;

static_assert(kKeyBlock == 16 && kMaxHeadSize == 256, "attention.metal has its own copies");

constexpr double kWorkPerAngle = 30;

Status rotary_angles(const RotaryAnglesArgs& args, Context& context) {
  const int64_t pairs = args.frequencies.size(0);
  const int64_t count = args.tokens.size(0) * pairs;
  OPKILN_TRY(metal::expect_work(context, kWorkPerAngle * count));
  return metal::launch(context, kShader, "rotary_angles", metal::grid_of(count),
                       {args.position, args.frequencies, args.angles, args.gain, pairs, count});
}

// Only ExecuTorch weighs the work, and only there can the host read the position.
double work_of(const AttentionArgs& args, const AttentionShape& shape) {
  const bool is_known = args.position.device == Device::kCpu;
  const int64_t positions = is_known ? *args.position.as<int64_t>() + shape.tokens : shape.capacity;
  return 2.0 * args.y.numel() * std::min(positions, shape.window);
}

Status attention(const AttentionArgs& args, Context& context) {
  const AttentionShape shape(args);
  OPKILN_TRY(metal::expect_work(context, work_of(args, shape)));
  const Int2 heads(shape.heads, shape.key_heads);
  const Int2 size_and_tokens(shape.size, shape.tokens);
  const Int2 capacity_and_window(shape.capacity, shape.window);
  const uint64_t dtypes = metal::dtypes_of(args.qkv, args.query_norm, args.key_norm);
  TensorView queries;
  OPKILN_TRY(metal::scratch(context, queries, DType::kFloat32, args.y.numel()));
  if (shape.capacity > 0) {
    OPKILN_TRY(metal::launch(
        context, kShader, "rotate_heads",
        {{shape.heads + 2 * shape.key_heads, shape.tokens}, {tiles::kLanes}},
        {args.qkv, args.angles, args.query_norm, args.key_norm, queries, args.key_cache,
         args.value_cache, dtypes, args.eps, args.key_scale, args.value_scale, args.position, heads,
         size_and_tokens, capacity_and_window}));
  }
  return metal::launch(
      context, kShader, "attend",
      {{shape.heads, shape.tokens}, {tiles::kVectorSimdgroups * tiles::kLanes}},
      {queries, args.key_cache, args.value_cache, args.y, dtypes, args.scale / args.key_scale,
       args.value_scale, args.position, heads, size_and_tokens, capacity_and_window});
}

}  // namespace

OPKILN_METAL_KERNEL(_rotary_angles, RotaryAnglesArgs, rotary_angles)
OPKILN_METAL_KERNEL(_attention, AttentionArgs, attention)

}  // namespace opkiln::ops
