#include <algorithm>

#include "kernels/cuda/features.cuh"
#include "kernels/cuda/vectors.cuh"
#include "ops/swiglu/swiglu.h"

namespace opkiln::ops {
namespace {

using namespace opkiln::cuda;

constexpr int kThreads = 128;
constexpr int kWide = 4;
constexpr int64_t kMostGridRows = 65535;

template <class T, int Count>
__global__ void __launch_bounds__(kThreads)
    swiglu_kernel(const void* gate_and_up, void* y, int64_t rows, int64_t width,
                  SigmoidSlope slope) {
  using Values = Vector<T, Count>;
  const int64_t vectors = width / Count;
  const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  await_earlier_kernels();
  for (int64_t row = blockIdx.y; row < rows && at < vectors; row += gridDim.y) {
    const Values gates = static_cast<const Values*>(gate_and_up)[2 * row * vectors + at];
    Values values = static_cast<const Values*>(gate_and_up)[(2 * row + 1) * vectors + at];
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = T(slope.activate(gates[i]) * values[i]);
    static_cast<Values*>(y)[row * vectors + at] = values;
  }
}

}  // namespace

Status swiglu_cuda(const SwigluArgs& args, Context& context) {
  const int64_t width = args.y.size(-1);
  const bool is_wide = width % kWide == 0 && are_aligned(args.gate_and_up.data, args.y.data);
  auto* kernel = visit_float(args.y.dtype, [&](auto zero) {
    using T = decltype(zero);
    return is_wide ? swiglu_kernel<T, kWide> : swiglu_kernel<T, 1>;
  });
  const dim3 blocks(ceil_div(width, kThreads * (is_wide ? kWide : 1)),
                    std::min(args.y.rows(), kMostGridRows));
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  return queue.launch({blocks, kThreads}, kernel, args.gate_and_up.data, args.y.data, args.y.rows(),
                      width, SigmoidSlope(args.activation));
}

OPKILN_KERNELS(_swiglu, SwigluArgs) { op.kernel(Device::kCuda, swiglu_cuda); }

}  // namespace opkiln::ops
