#include <algorithm>

#include "kernels/metal/arguments.h"
#include "ops/sdpa/sdpa.h"

OPKILN_METAL_SHADER(kShader, sdpa);

namespace opkiln::ops {
namespace {

using metal::Int2;

Status sdpa(const SdpaArgs& args, Context& context) {
  OPKILN_TRY(metal::expect_work(context, 2.0 * args.y.numel() * args.keys()));
  OPKILN_REQUIRE(std::max({args.queries(), args.keys(), args.query.size(-1), args.key.size(-1),
                           args.value.size(-1), args.y.size(-1)}) <= INT32_MAX / 2,
                 "on Metal, no size of query, key or value may reach 2^30");
  const auto mask_size = [&](int dim) { return args.mask ? args.mask->size(dim) : 1; };
  const metal::Grid grid = {
      {ceil_div(args.queries(), tiles::kAttentionSide), args.batches() * args.heads,
       ceil_div(args.value_size, tiles::kAttentionFeatures)},
      {tiles::kMatrixThreads}};
  return metal::launch(
      context, kShader, "sdpa", grid,
      {args.query, args.key, args.value, args.mask, args.y, metal::dtypes_of(args.query, args.mask),
       Int2(args.heads, args.key_heads), Int2(args.queries(), args.keys()),
       Int2(args.head_size, args.value_size), Int2(args.query.size(-1), args.query_start),
       Int2(args.key.size(-1), args.key_start), Int2(args.value.size(-1), args.value_start),
       Int2(mask_size(0), mask_size(1)), mask_size(2), args.key.rank == 4, args.causal, args.scale,
       args.masked_result()});
}

}  // namespace

OPKILN_METAL_KERNEL(_sdpa, SdpaArgs, sdpa)

}  // namespace opkiln::ops
