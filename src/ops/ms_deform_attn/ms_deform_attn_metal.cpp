#include "kernels/metal/arguments.h"
#include "ops/bilinear_metal.h"
#include "ops/ms_deform_attn/ms_deform_attn.h"

OPKILN_METAL_SHADER(kShader, ms_deform_attn);

namespace opkiln::ops {
namespace {

using metal::Int2;

// The function has `count` threads, and takes OPKILN_ATTENTION_PARAMETERS, then `own`.
template <class... Own>
Status launch(const DeformAttnArgs& args, Context& context, const char* function, int64_t count,
              const Own&... own) {
  return metal::launch(context, kShader, function, metal::grid_of(count),
                       {args.value, args.spatial_shapes, args.locations, args.weights,
                        metal::dtypes_of(args.value, args.locations, args.weights),
                        Int2(args.pixels(), args.heads()), Int2(args.depth(), args.queries()),
                        Int2(args.weights.size(3), args.weights.size(4)), count, own...});
}

Status begin(const DeformAttnArgs& args, Context& context) {
  const auto points = static_cast<double>(args.weights.numel());
  OPKILN_TRY(metal::expect_work(context, 4 * points * static_cast<double>(args.depth())));
  return check_fits_gpu(args);
}

Status forward(const DeformAttnArgs& args, Context& context) {
  OPKILN_TRY(begin(args, context));
  return launch(args, context, "attend", args.rows() * ceil_div(args.depth(), 4), args.output);
}

Status backward(const DeformAttnArgs& args, Context& context) {
  OPKILN_TRY(begin(args, context));
  const int64_t points = args.weights.numel();
  PointScratch lists;
  OPKILN_TRY(lists.reserve(context, points));
  OPKILN_TRY(launch(args, context, "differentiate_points", points, args.output, args.grad_locations,
                    args.grad_weights, lists.keys, lists.shares));
  OPKILN_TRY(lists.sort(context));
  return launch(args, context, "gather_pixels", args.value.rows() * ceil_div(args.depth(), 4),
                args.output, args.grad_value, lists.keys, lists.shares, points);
}

}  // namespace

OPKILN_METAL_KERNEL(ms_deform_attn, DeformAttnArgs, forward)
OPKILN_METAL_KERNEL(_ms_deform_attn_backward, DeformAttnArgs, backward)

}  // namespace opkiln::ops
