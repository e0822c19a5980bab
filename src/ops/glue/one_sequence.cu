#include "kernels/cuda/features.cuh"
#include "ops/glue/one_sequence.h"

namespace opkiln::ops {
namespace {

using namespace opkiln::cuda;

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    one_sequence_kernel(const int64_t* tokens, int64_t count, int64_t* flat, int64_t* last) {
  await_earlier_kernels();
  for (int64_t index = threadIdx.x; index < count; index += kThreads) flat[index] = tokens[index];
  if (threadIdx.x == 0) *last = count - 1;
}

Status one_sequence(const OneSequenceArgs& args, Context& context) {
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  return queue.launch({1, kThreads}, one_sequence_kernel, args.tokens.as<const int64_t>(),
                      args.flat.numel(), args.flat.as<int64_t>(), args.last.as<int64_t>());
}

}  // namespace

OPKILN_KERNELS(_one_sequence, OneSequenceArgs) { op.kernel(Device::kCuda, one_sequence); }

}  // namespace opkiln::ops
