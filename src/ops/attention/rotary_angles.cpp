#include "ops/attention/rotary_angles.h"

#include "ops/runs.h"

namespace opkiln::ops {
namespace {

Status check_rotary_angles(const RotaryAnglesArgs& args, Context& /*context*/) {
  return check_runs(args.position, args.tokens.size(0), INT64_MAX);
}

Status rotary_angles(const RotaryAnglesArgs& args, Context& context) {
  const int64_t pairs = args.frequencies.size(0);
  auto* angles = args.angles.as<float>();
  for (const Run& run : Runs(args.position, args.tokens.size(0))) {
    context.parallel_ranges(run.tokens * pairs, 1024, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        write_angle(index, pairs, run.position, args.frequencies.as<float>(),
                    static_cast<float>(args.gain), angles);
      }
    });
    angles += 2 * run.tokens * pairs;
  }
  return Status::success();
}

}  // namespace

OPKILN_OP(_rotary_angles, RotaryAnglesArgs) {
  using Args = RotaryAnglesArgs;
  op.doc("The rotations of a step's tokens, which every layer's attention shares.");
  op.input(&Args::tokens, "tokens", "[T]", DType::kInt64, "Only their number matters.");
  op.input(&Args::position, "position", "[...]", DType::kInt64, kRunsDoc);
  op.input(&Args::frequencies, "frequencies", "[P]", DType::kFloat32,
           "RoPE's angle for each pair of features, per position.");
  op.scalar(&Args::gain, "gain", "Multiplies every cosine and sine.");
  op.output(&Args::angles, "angles", "[T, 2, P]", DType::kFloat32, "The cosines, then the sines.");
  op.check(check_rotary_angles);
  op.kernel(Device::kCpu, rotary_angles);
}

}  // namespace opkiln::ops
