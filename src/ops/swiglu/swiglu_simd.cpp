#include "ops/swiglu/swiglu.h"

#include <algorithm>

#include "opkiln/simd/exp.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using simd::kLanes;

template <class T>
void gate_vector(SigmoidSlope slope, const T* gates, const T* ups, T* y) {
  const simd::F32 gate = simd::load(gates);
  const simd::F32 sloped = gate * simd::fma(gate * slope.cubic, gate, simd::splat(slope.linear));
  simd::store(y, gate / (1.0F + simd::exp(-sloped)) * simd::load(ups));
}

template <class T>
void gate_row(SigmoidSlope slope, const T* gates, int64_t width, T* y) {
  int64_t k = 0;
  for (; k + kLanes <= width; k += kLanes) gate_vector(slope, gates + k, gates + width + k, y + k);
  if (k == width) return;
  T last[3][kLanes] = {};
  std::copy(gates + k, gates + width, last[0]);
  std::copy(gates + width + k, gates + 2 * width, last[1]);
  gate_vector(slope, last[0], last[1], last[2]);
  std::copy_n(last[2], width - k, y + k);
}

}  // namespace

Status swiglu(const SwigluArgs& args, Context& context) {
  const int64_t width = args.y.size(-1);
  if (width == 0) return Status::success();
  const SigmoidSlope slope(args.activation);
  visit_float(args.y.dtype, [&](auto zero) {
    using T = decltype(zero);
    context.parallel_ranges(args.y.rows(), 16384 / width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        gate_row(slope, args.gate_and_up.as<T>() + 2 * row * width, width,
                 args.y.as<T>() + row * width);
      }
    });
  });
  return Status::success();
}

}  // namespace opkiln::ops::OPKILN_SIMD
