#include "ops/linear/linear.h"

#include <algorithm>

#include "kernels/cpu/panel_gemm.h"
#include "quant/cpu/dequantize_row.h"
#include "quant/cpu/matmul.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using namespace cpu::OPKILN_SIMD;
using namespace quant::OPKILN_SIMD;
using quant::kTileColumns;

// The backward product runs down the weight's rows, so each of those is a row of the panel.
class TransposedPanels final : public PanelSource {
 public:
  explicit TransposedPanels(const quant::PackedWeight& weight) : weight_(weight) {}

  void fill(int64_t first_output, int64_t first_input, int depth, float* panel) const override {
    const int64_t first_tile = first_output / kTileColumns;
    const int64_t tiles =
        std::min(ceil_div(kPanelWidth, kTileColumns), weight_.column_tiles - first_tile);
    float values[round_up(kPanelWidth, kTileColumns)] = {};
    for (int d = 0; d < depth; ++d) {
      dequantize_row(weight_, first_input + d, first_tile, tiles, values);
      std::copy_n(values + first_output % kTileColumns, kPanelWidth, panel + d * kPanelWidth);
    }
  }

 private:
  const quant::PackedWeight& weight_;
};

}  // namespace

Status linear(const LinearArgs& args, Context& context) {
  const quant::PackedWeight weight(args);
  const PackedMatrix matrix(weight);
  if (args.activations == quant::Activations::kFloat) {
    return matmul_float(args.x, matrix, args.bias, args.y, context);
  }
  const bool per_token = args.activations == quant::Activations::kInt8PerToken;
  return matmul_int8(args.x, matrix, per_token, args.bias, args.y, context);
}

Status linear_backward(const LinearBackwardArgs& args, Context& context) {
  const quant::PackedWeight weight(args);
  return panel_gemm(FloatRows(args.grad_y), TransposedPanels(weight), std::nullopt,
                    FloatRows(args.grad_x, weight.permutation), context);
}

}  // namespace opkiln::ops::OPKILN_SIMD
