#include "kernels/metal/matmul.h"
#include "ops/int4mv/int4mv.h"

OPKILN_METAL_SHADER(kShader, int4mv);

namespace opkiln::ops {
namespace {

Status int4mv(const Int4mvArgs& args, Context& context) {
  const metal::Product product{args.a, std::nullopt, args.c};
  OPKILN_TRY(metal::expect_work(context, product.work()));
  const bool is_vector = product.has_few_tokens();
  return product.launch(context, kShader, is_vector ? "int4mv_vector" : "int4mv_matrix",
                        is_vector ? product.vector_grid() : product.matrix_grid(), args.b,
                        args.scales_and_zeros, metal::dtypes_of(args.scales_and_zeros),
                        args.group_size);
}

}  // namespace

OPKILN_METAL_KERNEL(int4mv, Int4mvArgs, int4mv)

}  // namespace opkiln::ops
