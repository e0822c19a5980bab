// The epilogue is a pass over the finished product, so that the product's kernels don't multiply by
// the number of functions. It reads the result back from the cache, and needs no second tensor.
#include "opkiln/simd/exp.h"
#include "ops/linear_activation/linear_activation.h"
#include "quant/matmul.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using simd::F32;
using simd::kLanes;

// relu(x) - |x| Phi(-|x|), where log2 Phi is a polynomial fitted on [0, 6]. It is within 2e-7.
OPKILN_ALWAYS_INLINE F32 gelu(F32 x) {
  const F32 size = simd::min(simd::abs(x), simd::splat(6.0F));
  F32 series = simd::splat(2.83389264e-5F);
  OPKILN_UNROLL
  for (const float term : {-7.27057553e-4F, 7.94007424e-3F, -0.0531907713F, -0.458939218F,
                           -1.15114585F, -0.99999886F}) {
    series = simd::fma(series, size, simd::splat(term));
  }
  return simd::fma(-size, simd::exp2(series), simd::max(F32{}, x));
}

template <class T, class Function>
void apply(T* y, int64_t count, const Function& function) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) simd::store(y + at, function(simd::load(y + at)));
  simd::store_first(y + at, function(simd::load_first(y + at, count - at)), count - at);
}

template <class T>
void activate(Activation function, T* y, int64_t count) {
  if (function == Activation::kRelu)
    return apply(y, count, [](F32 x) { return simd::max(F32{}, x); });
  if (function == Activation::kGelu) return apply(y, count, [](F32 x) { return gelu(x); });
  apply(y, count, [slope = slope_of(function)](F32 x) {
    return x / (1.0F + simd::exp(-x * simd::fma(x * slope.cubic, x, simd::splat(slope.linear))));
  });
}

}  // namespace

Status linear_activation(const LinearActivationArgs& args, Context& context) {
  OPKILN_TRY(quant::OPKILN_SIMD::matmul(args.x, quant::PackedWeight(args), args.bias,
                                        args.activations, args.y, context));
  visit_float(args.y.dtype, [&](auto zero) {
    context.parallel_ranges(args.y.numel(), 16384, [&](int64_t begin, int64_t end) {
      activate(args.function, args.y.as<decltype(zero)>() + begin, end - begin);
    });
  });
  return Status::success();
}

}  // namespace opkiln::ops::OPKILN_SIMD
