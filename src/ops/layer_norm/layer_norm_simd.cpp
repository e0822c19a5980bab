#include <cmath>

#include "opkiln/simd.h"
#include "ops/layer_norm/layer_norm.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using simd::F32;
using simd::kLanes;

template <class T>
void normalize_row(const LayerNormArgs& args, int64_t row) {
  const int64_t width = args.x.size(-1);
  const int64_t whole = width - width % kLanes;
  const T* x = args.x.as<T>() + row * width;
  const T* residual = args.residual ? args.residual->as<T>() + row * width : nullptr;
  const T* weight = args.weight ? args.weight->as<T>() : nullptr;
  const T* bias = args.bias ? args.bias->as<T>() : nullptr;
  T* sum = args.sum.as<T>() + row * width;
  T* normed = args.normed.as<T>() + row * width;

  // Counting from the first value keeps the mean of equal values exact.
  const float origin = T(x[0] + (residual ? residual[0] : 0.0F));
  F32 lanes = {};
  for (int64_t k = 0; k < whole; k += kLanes) {
    simd::store(sum + k, simd::load(x + k) + (residual ? simd::load(residual + k) : F32{}));
    lanes += simd::load(sum + k) - origin;
  }
  float total = simd::reduce_sum(lanes);
  for (int64_t k = whole; k < width; ++k) {
    sum[k] = T(x[k] + (residual ? residual[k] : 0.0F));
    total += sum[k] - origin;
  }
  const float mean = origin + total / static_cast<float>(width);

  // A second pass, since the mean square less the squared mean would cancel.
  lanes = F32{};
  for (int64_t k = 0; k < whole; k += kLanes) {
    const F32 centred = simd::load(sum + k) - mean;
    lanes = simd::fma(centred, centred, lanes);
  }
  float squares = simd::reduce_sum(lanes);
  for (int64_t k = whole; k < width; ++k) squares += (sum[k] - mean) * (sum[k] - mean);
  const float scale =
      1 / std::sqrt(squares / static_cast<float>(width) + static_cast<float>(args.eps));

  for (int64_t k = 0; k < whole; k += kLanes) {
    simd::store(normed + k, simd::fma((simd::load(sum + k) - mean) * scale,
                                      weight ? simd::load(weight + k) : simd::splat(1.0F),
                                      bias ? simd::load(bias + k) : F32{}));
  }
  for (int64_t k = whole; k < width; ++k) {
    normed[k] = T((sum[k] - mean) * scale * (weight ? weight[k] : 1.0F) + (bias ? bias[k] : 0.0F));
  }
}

}  // namespace

Status layer_norm(const LayerNormArgs& args, Context& context) {
  if (args.x.numel() == 0) return Status::success();
  const auto kernel =
      visit_float(args.x.dtype, [](auto zero) { return &normalize_row<decltype(zero)>; });
  context.parallel_ranges(args.x.rows(), 16384 / args.x.size(-1), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) kernel(args, row);
  });
  return Status::success();
}

}  // namespace opkiln::ops::OPKILN_SIMD
