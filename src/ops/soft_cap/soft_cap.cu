#include "kernels/cuda/features.cuh"
#include "ops/soft_cap/soft_cap.h"

namespace opkiln::ops {
namespace {

using namespace opkiln::cuda;

constexpr int kThreads = 256;
constexpr int kInFlight = 4;

__global__ void __launch_bounds__(kThreads)
    soft_cap_kernel(const float* x, float* y, int64_t count, float cap) {
  const int64_t first = int64_t{blockIdx.x} * kInFlight * kThreads + threadIdx.x;
  await_earlier_kernels();
  float values[kInFlight];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) values[i] = x[min(first + i * kThreads, count - 1)];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    if (first + i * kThreads < count) y[first + i * kThreads] = cap * tanhf(values[i] / cap);
  }
}

Status soft_cap_cuda(const SoftCapArgs& args, Context& context) {
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  return queue.launch({dim3(ceil_div(args.y.numel(), kInFlight * kThreads)), kThreads},
                      soft_cap_kernel, args.x.as<float>(), args.y.as<float>(), args.y.numel(),
                      static_cast<float>(args.cap));
}

}  // namespace

OPKILN_KERNELS(_soft_cap, SoftCapArgs) { op.kernel(Device::kCuda, soft_cap_cuda); }

}  // namespace opkiln::ops
