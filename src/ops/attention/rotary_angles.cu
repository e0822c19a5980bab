#include "kernels/cuda/features.cuh"
#include "ops/attention/rotary_angles.h"
#include "ops/runs.cuh"

namespace opkiln::ops {
namespace {

using namespace opkiln::cuda;

constexpr int kThreads = 64;

// A block for each token. One that is in no run gets zeros.
__global__ void __launch_bounds__(kThreads)
    angles_kernel(const DeviceRuns runs, int64_t pairs, const float* frequencies, float gain,
                  float* angles) {
  await_earlier_kernels();
  const FoundRun run = runs.of_token(blockIdx.x);
  for (int64_t pair = threadIdx.x; pair < pairs; pair += kThreads) {
    write_angle(run.offset * pairs + pair, pairs, run.position, frequencies,
                run.tokens > 0 ? gain : 0, angles + 2 * pairs * (blockIdx.x - run.offset));
  }
}

Status rotary_angles_cuda(const RotaryAnglesArgs& args, Context& context) {
  const int64_t tokens = args.tokens.size(0);
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  return queue.launch({static_cast<unsigned>(tokens), kThreads}, angles_kernel,
                      DeviceRuns(args.position, tokens), args.frequencies.size(0),
                      args.frequencies.as<float>(), static_cast<float>(args.gain),
                      args.angles.as<float>());
}

}  // namespace

OPKILN_KERNELS(_rotary_angles, RotaryAnglesArgs) { op.kernel(Device::kCuda, rotary_angles_cuda); }

}  // namespace opkiln::ops
