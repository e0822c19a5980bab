#include "opkiln/metal.h"
#include "ops/output_gate/output_gate.h"

OPKILN_METAL_SHADER(kShader, output_gate);

namespace opkiln::ops {
namespace {

constexpr double kWorkPerSigmoid = 10;

Status split_gates(const SplitGatesArgs& args, Context& context) {
  const int64_t count = args.projected.numel();
  OPKILN_TRY(metal::expect_work(context, static_cast<double>(count)));
  return metal::launch(context, kShader, "split_gates", metal::grid_of(count),
                       {args.projected, args.qkv, args.gates, args.qkv.dtype,
                        args.projected.size(1), args.gates.size(1), args.head_size, count});
}

Status sigmoid_gate(const SigmoidGateArgs& args, Context& context) {
  const int64_t count = args.y.numel();
  OPKILN_TRY(metal::expect_work(context, kWorkPerSigmoid * count));
  return metal::launch(context, kShader, "sigmoid_gate", metal::grid_of(count),
                       {args.x, args.gates, args.y, args.y.dtype, count});
}

}  // namespace

OPKILN_METAL_KERNEL(_split_gates, SplitGatesArgs, split_gates)
OPKILN_METAL_KERNEL(_sigmoid_gate, SigmoidGateArgs, sigmoid_gate)

}  // namespace opkiln::ops
