#include "ops/soft_cap/soft_cap.h"

#include <cmath>

namespace opkiln::ops {
namespace {

Status check_soft_cap(const SoftCapArgs& args, Context& /*context*/) {
  OPKILN_REQUIRE(args.cap > 0 && std::isfinite(args.cap), "cap must be positive and finite, got %g",
                 args.cap);
  return Status::success();
}

Status soft_cap_reference(const SoftCapArgs& args, Context& context) {
  context.parallel_ranges(args.y.numel(), 4096, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      args.y.as<float>()[at] =
          static_cast<float>(args.cap * std::tanh(args.x.as<float>()[at] / args.cap));
    }
  });
  return Status::success();
}

}  // namespace

OPKILN_OP(_soft_cap, SoftCapArgs) {
  op.doc("cap * tanh(x / cap), which keeps Gemma's logits within the cap.");
  op.input(&SoftCapArgs::x, "x", "[...]", DType::kFloat32, "The logits.");
  op.scalar(&SoftCapArgs::cap, "cap", "The greatest magnitude of a result.");
  op.output(&SoftCapArgs::y, "y", "[...]", DType::kFloat32, "The capped logits.");
  op.check(check_soft_cap);
  op.kernel(Device::kCpu, soft_cap_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(soft_cap));
}

}  // namespace opkiln::ops
