#include "quant/matmul.h"

#include <algorithm>

#include "kernels/cpu/panel_gemm.h"
#include "quant/cpu/dequantize_row.h"
#include "quant/cpu/matmul.h"

namespace opkiln::quant::OPKILN_SIMD {
namespace {

using namespace cpu::OPKILN_SIMD;

// The backward product runs down the weight's rows, so each of those is a row of the panel.
class TransposedPanels final : public PanelSource {
 public:
  explicit TransposedPanels(const PackedWeight& weight) : weight_(weight) {}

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
  const PackedWeight& weight_;
};

}  // namespace

Status matmul(const TensorView& x, const PackedWeight& weight,
              const std::optional<TensorView>& bias, Activations activations, const TensorView& y,
              Context& context) {
  const PackedMatrix matrix(weight);
  if (activations == Activations::kFloat) return matmul_float(x, matrix, bias, y, context);
  const bool per_token = activations == Activations::kInt8PerToken;
  // This mode's result is the same on every device, so it leaves the levels as they are.
  if (per_token && matrix.has_table() && !matrix.table.is_exact) {
    TensorView rounded;
    OPKILN_TRY(round_tokens(x, rounded, context));
    return matmul_float(rounded, matrix, bias, y, context);
  }
  return matmul_int8(x, matrix, per_token, bias, y, context);
}

Status matmul_backward(const TensorView& grad_y, const PackedWeight& weight,
                       const TensorView& grad_x, Context& context) {
  return panel_gemm(FloatRows(grad_y), TransposedPanels(weight), std::nullopt,
                    FloatRows(grad_x, weight.permutation), context);
}

}  // namespace opkiln::quant::OPKILN_SIMD
