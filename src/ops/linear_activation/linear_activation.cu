// As on a CPU, the function is a pass over the finished product, which it finds in L2.
#include "kernels/cuda/vectors.cuh"
#include "ops/linear_activation/linear_activation.h"
#include "quant/cuda/matmul.cuh"

namespace opkiln::ops {
namespace {

using namespace opkiln::cuda;

constexpr int kThreads = 256;
constexpr int kWide = 8;

template <class T, int Count>
__global__ void __launch_bounds__(kThreads)
    activate_kernel(void* y, int64_t vectors, Activation function, SigmoidSlope slope) {
  await_earlier_kernels();
  for (int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x; at < vectors;
       at += int64_t{gridDim.x} * kThreads) {
    Vector<T, Count> values = static_cast<Vector<T, Count>*>(y)[at];
    const auto apply = [&](const auto& activate) {
#pragma unroll
      for (int i = 0; i < Count; ++i) values[i] = T(activate(values[i]));
    };
    if (function == Activation::kRelu) {
      apply([](float x) { return x < 0 ? 0 : x; });
    } else if (function == Activation::kGelu) {
      apply([](float x) { return x / 2 * (1 + erff(x * static_cast<float>(M_SQRT1_2))); });
    } else {
      apply([&](float x) { return slope.activate(x); });
    }
    static_cast<Vector<T, Count>*>(y)[at] = values;
  }
}

Status linear_activation_cuda(const LinearActivationArgs& args, Context& context) {
  const TensorView& y = args.y;
  OPKILN_TRY(quant::gpu::matmul(context, args.x, quant::PackedWeight(args), args.bias,
                                args.activations, y));
  const bool is_wide = y.numel() % kWide == 0 && are_aligned(y.data);
  auto* kernel = visit_float(y.dtype, [&](auto zero) {
    using T = decltype(zero);
    return is_wide ? activate_kernel<T, kWide> : activate_kernel<T, 1>;
  });
  const int64_t vectors = is_wide ? y.numel() / kWide : y.numel();
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  return queue.launch({blocks_for(vectors, kThreads), kThreads}, kernel, y.data, vectors,
                      args.function, slope_of(args.function));
}

}  // namespace

OPKILN_KERNELS(_linear_activation, LinearActivationArgs) {
  op.kernel(Device::kCuda, linear_activation_cuda);
}

}  // namespace opkiln::ops
