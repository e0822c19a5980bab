#include "opkiln/metal.h"
#include "ops/soft_cap/soft_cap.h"

OPKILN_METAL_SHADER(kShader, soft_cap);

namespace opkiln::ops {
namespace {

constexpr double kWorkPerElement = 10;

Status soft_cap(const SoftCapArgs& args, Context& context) {
  const int64_t count = args.y.numel();
  OPKILN_TRY(metal::expect_work(context, kWorkPerElement * count));
  return metal::launch(context, kShader, "soft_cap", metal::grid_of(count),
                       {args.x, args.y, args.cap, count});
}

}  // namespace

OPKILN_METAL_KERNEL(_soft_cap, SoftCapArgs, soft_cap)

}  // namespace opkiln::ops
