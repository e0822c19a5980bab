#include "kernels/metal/tensors.metal.h"

using namespace opkiln;

// As Activation in linear_activation.h.
enum : uint { kRelu, kGelu, kGeluTanh, kQuickGelu, kSilu };

// Metal has no erf. This is the fit of linear_activation_simd.cpp.
inline float gelu(float x) {
  const float size = fmin(fabs(x), 6.0F);
  float series = fma(2.83389264e-5F, size, -7.27057553e-4F);
  series = fma(fma(series, size, 7.94007424e-3F), size, -0.0531907713F);
  series = fma(fma(series, size, -0.458939218F), size, -1.15114585F);
  return fma(-size, precise::exp2(fma(series, size, -0.99999886F)), x < 0.0F ? 0.0F : x);
}

inline float activate(uint function, float x) {
  if (function == kRelu) return x < 0.0F ? 0.0F : x;
  if (function == kGelu) return gelu(x);
  const float slope = function == kGeluTanh    ? fma(0.0713548163F * x, x, 1.59576912F)
                      : function == kQuickGelu ? 1.702F
                                               : 1.0F;
  return x / (1.0F + precise::exp(-x * slope));
}

kernel void activate_in_place(device void* y, constant ulong& dtypes, constant uint& function,
                              constant uint& count, uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  const DType dtype = dtype_at(dtypes, 0);
  store_float(y, dtype, index, activate(function, load_float(y, dtype, index)));
}
