// For the layers that a quantized model leaves in float. The hosts' own products want weights of
// the activations' dtype, and ExecuTorch's reads them at a fraction of the memory's speed.
#include "ops/dense_linear/dense_linear.h"

namespace opkiln::ops {
namespace {

Status dense_linear_reference(const DenseLinearArgs& args, Context& context) {
  const int64_t rows = args.weight.size(0);
  const int64_t depth = args.weight.size(1);
  context.parallel_for(args.y.numel(), [&](int64_t index, int /*worker*/) {
    const int64_t m = index / rows;
    const int64_t n = index % rows;
    double sum = args.bias ? load_float(args.bias->data, args.bias->dtype, n) : 0;
    for (int64_t k = 0; k < depth; ++k) {
      const double weight = load_float(args.weight.data, args.weight.dtype, n * depth + k);
      sum += weight * load_float(args.x.data, args.x.dtype, m * depth + k);
    }
    store_float(args.y.data, args.y.dtype, index, static_cast<float>(sum));
  });
  return Status::success();
}

}  // namespace

OPKILN_OP(_dense_linear, DenseLinearArgs) {
  op.doc("Multiplies by float weights, whose dtype need not be that of x.");
  op.input(&DenseLinearArgs::x, "x", "[..., K]", kFloats, "The activations.");
  op.input(&DenseLinearArgs::weight, "weight", "[N, K]", kFloats, "A row for each output.");
  op.input(&DenseLinearArgs::bias, "bias", "[N]", kFloats, "Added to each product.");
  op.output(&DenseLinearArgs::y, "y", "[..., N]", dtype_of("x"), "The products.");
  op.kernel(Device::kCpu, dense_linear_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(dense_linear));
}

}  // namespace opkiln::ops
