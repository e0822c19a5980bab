#include "ops/linear/product_metal.h"

#include "kernels/metal/matmul.h"
#include "quant/metal/packed_weight.h"

OPKILN_METAL_SHADER(kShader, linear);

namespace opkiln::ops {
namespace {

Status multiply(const metal::Product& product, const quant::PackedWeightArgs& args,
                const char* function, const metal::Grid& grid, Context& context) {
  return quant::with_metal_arguments(args, [&](const auto&... weight) {
    return product.launch(context, kShader, function, grid, weight...);
  });
}

// "int8" stays in float, as it may: Apple's GPUs would gain nothing from the rounding.
Status prepare_inputs(const LinearArgs& args, TensorView& x, Context& context) {
  const bool rounds = args.activations == quant::Activations::kInt8PerToken;
  if (args.x.numel() == 0 || !(rounds || args.permutation)) return Status::success();
  OPKILN_TRY(metal::scratch(context, x, DType::kFloat32, args.x.numel()));
  return quant::with_metal_arguments(args, [&](const auto&... weight) {
    return metal::launch(context, kShader, "prepare_token", {{args.x.rows()}, {tiles::kRowThreads}},
                         {args.x, x, metal::dtypes_of(args.x), rounds, weight...});
  });
}

}  // namespace

Status linear_on_metal(const LinearArgs& args, Context& context) {
  metal::Product product{args.x, args.bias, args.y};
  OPKILN_TRY(metal::expect_work(context, product.work()));
  OPKILN_TRY(prepare_inputs(args, product.x, context));
  if (!product.has_few_tokens()) {
    return multiply(product, args, "linear_matrix", product.matrix_grid(), context);
  }
  return multiply(product, args, quant::vector_function(args),
                  product.vector_grid(quant::vector_simdgroups(args)), context);
}

Status linear_backward_on_metal(const LinearBackwardArgs& args, Context& context) {
  const metal::Product product{args.grad_y, std::nullopt, args.grad_x};
  OPKILN_TRY(metal::expect_work(context, product.work()));
  return multiply(product, args, "linear_backward", product.matrix_grid(), context);
}

}  // namespace opkiln::ops
