#include "ops/soft_cap/soft_cap.h"

#include "opkiln/simd/exp.h"

namespace opkiln::ops::OPKILN_SIMD {

Status soft_cap(const SoftCapArgs& args, Context& context) {
  const auto cap = static_cast<float>(args.cap);
  const auto capped = [cap](simd::F32 x) {
    return cap - 2 * cap / (simd::exp(x * (2 / cap)) + 1.0F);
  };
  const float* x = args.x.as<float>();
  float* y = args.y.as<float>();
  context.parallel_ranges(args.y.numel(), 16384, [&](int64_t at, int64_t end) {
    for (; at + simd::kLanes <= end; at += simd::kLanes) {
      simd::store(y + at, capped(simd::load(x + at)));
    }
    if (at < end) simd::store_first(y + at, capped(simd::load_first(x + at, end - at)), end - at);
  });
  return Status::success();
}

}  // namespace opkiln::ops::OPKILN_SIMD
