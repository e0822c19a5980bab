#include "ops/rms_norm/rms_norm.h"

#include <cmath>

namespace opkiln::ops {

Status rms_norm_reference(const RmsNormArgs& args, Context& context) {
  const DType dtype = args.x.dtype;
  const int64_t width = args.x.size(-1);
  context.parallel_for(width == 0 ? 0 : args.x.rows(), [&](int64_t row, int /*worker*/) {
    double squares = 0;
    for (int64_t at = row * width; at < (row + 1) * width; ++at) {
      const float added = args.residual ? load_float(args.residual->data, dtype, at) : 0;
      store_float(args.sum.data, dtype, at, load_float(args.x.data, dtype, at) + added);
      squares += std::pow(load_float(args.sum.data, dtype, at), 2);
    }
    const double scale = 1 / std::sqrt(squares / static_cast<double>(width) + args.eps);
    for (int64_t k = 0; k < width; ++k) {
      const double value = load_float(args.sum.data, dtype, row * width + k) * scale;
      store_float(args.normed.data, dtype, row * width + k,
                  static_cast<float>(value * load_float(args.weight.data, args.weight.dtype, k)));
    }
  });
  return Status::success();
}

OPKILN_OP(_rms_norm, RmsNormArgs) {
  op.doc("Adds a block's result to the residual stream, and normalizes that for the next block.");
  op.input(&RmsNormArgs::x, "x", "[..., D]", kFloats, "The block's result.");
  op.input(&RmsNormArgs::residual, "residual", "[..., D]", dtype_of("x"), "The stream so far.");
  op.input(&RmsNormArgs::weight, "weight", "[D]", kFloats, "Each feature's gain.");
  op.scalar(&RmsNormArgs::eps, "eps", "Added to the mean square.");
  op.output(&RmsNormArgs::normed, "normed", "[..., D]", dtype_of("x"), "The sum, normalized.");
  op.output(&RmsNormArgs::sum, "sum", "[..., D]", dtype_of("x"), "x + residual.");
  op.kernel(Device::kCpu, rms_norm_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(rms_norm));
}

}  // namespace opkiln::ops
