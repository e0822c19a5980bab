#include "kernels/metal/matmul.h"
#include "ops/dense_linear/dense_linear.h"

OPKILN_METAL_SHADER(kShader, dense_linear);

namespace opkiln::ops {
namespace {

Status dense_linear(const DenseLinearArgs& args, Context& context) {
  const metal::Product product{args.x, args.bias, args.y};
  OPKILN_TRY(metal::expect_work(context, product.work()));
  const bool is_vector = product.has_few_tokens();
  return product.launch(context, kShader, is_vector ? "dense_vector" : "dense_matrix",
                        is_vector ? product.vector_grid() : product.matrix_grid(), args.weight,
                        metal::dtypes_of(args.weight));
}

}  // namespace

OPKILN_METAL_KERNEL(_dense_linear, DenseLinearArgs, dense_linear)

}  // namespace opkiln::ops
