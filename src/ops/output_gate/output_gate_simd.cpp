#include "ops/output_gate/output_gate.h"

#include "opkiln/simd/exp.h"

namespace opkiln::ops::OPKILN_SIMD {

Status sigmoid_gate(const SigmoidGateArgs& args, Context& context) {
  const auto gated = [](simd::F32 x, simd::F32 gate) { return x / (1.0F + simd::exp(-gate)); };
  visit_float(args.y.dtype, [&](auto zero) {
    using T = decltype(zero);
    const T* x = args.x.as<T>();
    const T* gates = args.gates.as<T>();
    T* y = args.y.as<T>();
    context.parallel_ranges(args.y.numel(), 16384, [&](int64_t at, int64_t end) {
      for (; at + simd::kLanes <= end; at += simd::kLanes) {
        simd::store(y + at, gated(simd::load(x + at), simd::load(gates + at)));
      }
      const int64_t rest = end - at;
      simd::store_first(
          y + at, gated(simd::load_first(x + at, rest), simd::load_first(gates + at, rest)), rest);
    });
  });
  return Status::success();
}

}  // namespace opkiln::ops::OPKILN_SIMD
