#include "ops/layer_norm/layer_norm.h"

#include <cmath>

namespace opkiln::ops {
namespace {

Status layer_norm_reference(const LayerNormArgs& args, Context& context) {
  const DType dtype = args.x.dtype;
  const int64_t width = args.x.size(-1);
  const auto read = [&](const std::optional<TensorView>& tensor, int64_t at, float absent) {
    return tensor ? load_float(tensor->data, dtype, at) : absent;
  };
  context.parallel_for(width == 0 ? 0 : args.x.rows(), [&](int64_t row, int /*worker*/) {
    const int64_t first = row * width;
    const auto sum = [&](int64_t k) { return load_float(args.sum.data, dtype, first + k); };
    double mean = 0;
    for (int64_t k = 0; k < width; ++k) {
      store_float(args.sum.data, dtype, first + k,
                  load_float(args.x.data, dtype, first + k) + read(args.residual, first + k, 0));
      mean += sum(k);
    }
    mean /= static_cast<double>(width);
    double squares = 0;
    for (int64_t k = 0; k < width; ++k) squares += std::pow(sum(k) - mean, 2);
    const double scale = 1 / std::sqrt(squares / static_cast<double>(width) + args.eps);
    for (int64_t k = 0; k < width; ++k) {
      const double value =
          (sum(k) - mean) * scale * read(args.weight, k, 1) + read(args.bias, k, 0);
      store_float(args.normed.data, dtype, first + k, static_cast<float>(value));
    }
  });
  return Status::success();
}

}  // namespace

OPKILN_OP(_layer_norm, LayerNormArgs) {
  op.doc("Adds a block's result to the residual stream, and gives that and its layer norm.");
  op.input(&LayerNormArgs::x, "x", "[..., D]", kFloats, "The block's result.");
  op.input(&LayerNormArgs::residual, "residual", "[..., D]", dtype_of("x"), "The stream so far.");
  op.input(&LayerNormArgs::weight, "weight", "[D]", dtype_of("x"), "Each feature's gain.");
  op.input(&LayerNormArgs::bias, "bias", "[D]", dtype_of("x"), "Each feature's offset.");
  op.scalar(&LayerNormArgs::eps, "eps", "Added to the variance.");
  op.output(&LayerNormArgs::normed, "normed", "[..., D]", dtype_of("x"), "The sum, normalized.");
  op.output(&LayerNormArgs::sum, "sum", "[..., D]", dtype_of("x"), "x + residual.");
  op.kernel(Device::kCpu, layer_norm_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(layer_norm));
}

}  // namespace opkiln::ops
