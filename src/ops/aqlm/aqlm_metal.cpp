#include "kernels/metal/matmul.h"
#include "ops/aqlm/aqlm.h"

OPKILN_METAL_SHADER(kShader, aqlm);

namespace opkiln::ops {
namespace {

Status multiply(const metal::Product& product, const AqlmWeightArgs& args, const char* function,
                const metal::Grid& grid, Context& context) {
  OPKILN_TRY(metal::expect_work(context, product.work()));
  const AqlmWeight weight(args);
  return product.launch(context, kShader, function, grid, args.codes, args.codebooks, args.scales,
                        metal::dtypes_of(args.codes, args.codebooks, args.scales),
                        metal::Int2(weight.rows, weight.columns),
                        metal::Int2(weight.books, weight.entries),
                        metal::Int2(weight.out_group, weight.in_group));
}

Status aqlm_linear(const AqlmLinearArgs& args, Context& context) {
  const metal::Product product{args.input, args.bias, args.output};
  return product.has_few_tokens()
             ? multiply(product, args, "aqlm_vector", product.vector_grid(), context)
             : multiply(product, args, "aqlm_matrix", product.matrix_grid(), context);
}

Status aqlm_backward(const AqlmBackwardArgs& args, Context& context) {
  const metal::Product product{args.grad_output, std::nullopt, args.grad_input};
  return multiply(product, args, "aqlm_backward", product.matrix_grid(), context);
}

}  // namespace

OPKILN_METAL_KERNEL(aqlm_linear, AqlmLinearArgs, aqlm_linear)
OPKILN_METAL_KERNEL(code2x8_lut_matmat, AqlmLinearArgs, aqlm_linear)
OPKILN_METAL_KERNEL(_aqlm_linear_backward, AqlmBackwardArgs, aqlm_backward)

}  // namespace opkiln::ops
