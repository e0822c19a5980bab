#include "quant/matmul.h"

#include <algorithm>
#include <cmath>

#include "quant/activations.h"
#include "quant/byte_levels.h"

namespace opkiln::quant {
namespace {

// Unlike std::max, this keeps a NaN.
float greater(float a, float b) { return std::isnan(a) || a > b ? a : b; }

// Replaces each value by what is left of it after rounding.
void round_token(float* values, int64_t count, Activations mode) {
  const int64_t block = mode == Activations::kInt8 ? kTileColumns : count;
  for (int64_t first = 0; first < count; first += block) {
    const int64_t end = std::min(first + block, count);
    float low = 0;
    float high = 0;
    for (int64_t k = first; k < end; ++k) {
      low = std::min(low, values[k]);
      high = greater(high, values[k]);
    }
    const Rounding rounding = mode == Activations::kInt8 ? block_rounding(greater(high, -low))
                                                         : token_rounding(low, high);
    for (int64_t k = first; k < end; ++k) values[k] = rounding.apply(values[k]);
  }
}

Status check_matrix(const char* name, const TensorView& view, int64_t rows, int64_t columns) {
  OPKILN_REQUIRE(view.device == Device::kCpu && kFloats.has(view.dtype) && view.rank > 0 &&
                     view.rows() == rows && view.size(-1) == columns && view.is_contiguous(),
                 "a packed product needs %s as %" PRId64 " x %" PRId64
                 " contiguous floats on the CPU",
                 name, rows, columns);
  return Status::success();
}

template <class Function>
Function* version_for(const Context& context, Function* reference, const PerIsa<Function>& others) {
  Function* const found = others.functions[static_cast<int>(level_of(context.isa()))];
  return found != nullptr ? found : reference;
}

}  // namespace

Status round_tokens(const TensorView& x, TensorView& rounded, Context& context) {
  const int64_t depth = x.size(-1);
  float* values = nullptr;
  OPKILN_TRY(context.scratch(values, x.numel()));
  context.parallel_for(x.rows(), [&](int64_t m, int /*worker*/) {
    float* token = values + m * depth;
    for (int64_t k = 0; k < depth; ++k) token[k] = load_float(x.data, x.dtype, m * depth + k);
    round_token(token, depth, Activations::kInt8PerToken);
  });
  rounded = x;
  rounded.data = values;
  rounded.dtype = DType::kFloat32;
  return Status::success();
}

Status matmul_reference(const TensorView& x, const PackedWeight& weight,
                        const std::optional<TensorView>& bias, Activations activations,
                        const TensorView& y, Context& context) {
  if (y.numel() == 0) return Status::success();
  const int64_t tokens = x.rows();
  const int64_t depth = weight.columns;
  float* inputs = nullptr;
  float* rows = nullptr;
  OPKILN_TRY(context.scratch(inputs, tokens * depth));
  OPKILN_TRY(context.scratch(rows, context.threads() * depth));

  context.parallel_for(tokens, [&](int64_t m, int /*worker*/) {
    float* token = inputs + m * depth;
    for (int64_t k = 0; k < depth; ++k) {
      token[k] = load_float(x.data, x.dtype, m * depth + weight.feature(k));
    }
    if (activations != Activations::kFloat) round_token(token, depth, activations);
  });
  PackedWeight rounded = weight;
  float levels[kLevels];
  if (weight.levels != nullptr && activations == Activations::kInt8) {
    const ByteLevels bytes(weight.levels);
    std::transform(bytes.steps, bytes.steps + kLevels, levels,
                   [&](int8_t steps) { return bytes.unit * static_cast<float>(steps); });
    rounded.levels = levels;
  }
  context.parallel_for(weight.rows, [&](int64_t n, int worker) {
    float* w = rows + worker * depth;
    for (int64_t k = 0; k < depth; ++k) w[k] = rounded.value(n, k);
    for (int64_t m = 0; m < tokens; ++m) {
      double sum = bias ? load_float(bias->data, bias->dtype, n) : 0;
      for (int64_t k = 0; k < depth; ++k) sum += static_cast<double>(inputs[m * depth + k]) * w[k];
      store_float(y.data, y.dtype, m * weight.rows + n, static_cast<float>(sum));
    }
  });
  return Status::success();
}

Status matmul_backward_reference(const TensorView& grad_y, const PackedWeight& weight,
                                 const TensorView& grad_x, Context& context) {
  if (grad_x.numel() == 0) return Status::success();
  const int64_t depth = weight.rows;
  float* columns = nullptr;
  OPKILN_TRY(context.scratch(columns, context.threads() * depth));
  context.parallel_for(weight.columns, [&](int64_t k, int worker) {
    float* w = columns + worker * depth;
    for (int64_t n = 0; n < depth; ++n) w[n] = weight.value(n, k);
    for (int64_t m = 0; m < grad_y.rows(); ++m) {
      double sum = 0;
      for (int64_t n = 0; n < depth; ++n) {
        sum += static_cast<double>(w[n]) * load_float(grad_y.data, grad_y.dtype, m * depth + n);
      }
      store_float(grad_x.data, grad_x.dtype, m * weight.columns + weight.feature(k),
                  static_cast<float>(sum));
    }
  });
  return Status::success();
}

Status matmul(const TensorView& x, const PackedWeight& weight,
              const std::optional<TensorView>& bias, Activations activations, const TensorView& y,
              Context& context) {
  OPKILN_TRY(check_matrix("x", x, x.rows(), weight.columns));
  OPKILN_TRY(check_matrix("y", y, x.rows(), weight.rows));
  if (bias) OPKILN_TRY(check_matrix("bias", *bias, 1, weight.rows));
  return version_for(context, matmul_reference, OPKILN_SIMD_VERSIONS(matmul))(
      x, weight, bias, activations, y, context);
}

Status matmul_backward(const TensorView& grad_y, const PackedWeight& weight,
                       const TensorView& grad_x, Context& context) {
  OPKILN_TRY(check_matrix("grad_y", grad_y, grad_y.rows(), weight.rows));
  OPKILN_TRY(check_matrix("grad_x", grad_x, grad_y.rows(), weight.columns));
  return version_for(context, matmul_backward_reference, OPKILN_SIMD_VERSIONS(matmul_backward))(
      grad_y, weight, grad_x, context);
}

}  // namespace opkiln::quant
