#include "kernels/metal/arguments.h"
#include "ops/glue/glue.h"

OPKILN_METAL_SHADER(kShader, glue);

namespace opkiln::ops {
namespace {

template <class... Arguments>
Status for_each_of(const TensorView& y, Context& context, const char* kernel,
                   const Arguments&... arguments) {
  OPKILN_TRY(metal::expect_work(context, static_cast<double>(y.numel())));
  return metal::launch(context, kShader, kernel, metal::grid_of(y.numel()),
                       {arguments..., y.numel()});
}

Status take_rows(const TakeRowsArgs& args, Context& context) {
  return for_each_of(args.rows, context, "take_rows", args.x, args.indices, args.rows,
                     metal::dtypes_of(args.x), args.x.size(0), args.x.size(1));
}

Status take_columns(const TakeColumnsArgs& args, Context& context) {
  return for_each_of(args.y, context, "take_columns", args.x, args.y, args.y.dtype, args.x.size(-1),
                     args.first, args.count);
}

Status take_runs(const TakeRunsArgs& args, Context& context) {
  return for_each_of(args.kept, context, "take_runs", args.tokens, args.position, args.rows,
                     args.kept, args.runs, metal::listed_runs(args.position), args.tokens.size(0));
}

Status concatenate(const ConcatenateArgs& args, Context& context) {
  return for_each_of(args.y, context, "concatenate", args.left, args.right, args.y,
                     metal::dtypes_of(args.y), args.left.size(-1), args.y.size(-1));
}

Status add(const AddArgs& args, Context& context) {
  return for_each_of(args.y, context, "add", args.left, args.right, args.y,
                     metal::dtypes_of(args.y));
}

Status scale(const ScaleArgs& args, Context& context) {
  return for_each_of(args.y, context, "scale", args.x, args.y, metal::dtypes_of(args.x, args.y),
                     args.factor);
}

}  // namespace

OPKILN_METAL_KERNEL(_take_rows, TakeRowsArgs, take_rows)
OPKILN_METAL_KERNEL(_take_columns, TakeColumnsArgs, take_columns)
OPKILN_METAL_KERNEL(_take_runs, TakeRunsArgs, take_runs)
OPKILN_METAL_KERNEL(_concatenate, ConcatenateArgs, concatenate)
OPKILN_METAL_KERNEL(_add, AddArgs, add)
OPKILN_METAL_KERNEL(_scale, ScaleArgs, scale)

}  // namespace opkiln::ops
