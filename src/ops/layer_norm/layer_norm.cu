// A block for each row. A thread keeps its first vector in registers, and reads any others back
// from the sum that it stored.
#include <algorithm>

#include "kernels/cuda/features.cuh"
#include "kernels/cuda/vectors.cuh"
#include "ops/layer_norm/layer_norm.h"

namespace opkiln::ops {
namespace {

using namespace opkiln::cuda;

constexpr int kMostThreads = 1024;
constexpr int kWide = 8;

template <class T>
struct Tensors {
  const T* x;
  const T* residual;
  const T* weight;
  const T* bias;
  T* normed;
  T* sum;
};

template <class T, int Count>
__global__ void __launch_bounds__(kMostThreads)
    layer_norm_kernel(const Tensors<T> tensors, int64_t rows, int64_t width, float eps) {
  using Values = Vector<T, Count>;
  __shared__ float warp_sums[2][kMostThreads / kWarpSize];
  // The two sums of a row take turns with the two arrays, so one barrier serves each.
  const auto block_mean = [&](float value, float* slots) {
    const unsigned lane = threadIdx.x % kWarpSize;
    value = warp_sum(value);
    if (lane == 0) slots[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    return warp_sum(lane < blockDim.x / kWarpSize ? slots[lane] : 0) / static_cast<float>(width);
  };
  const auto load = [](const T* data, int64_t at, float absent) {
    if (data != nullptr) return reinterpret_cast<const Values&>(data[at]);
    Values values;
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = T(absent);
    return values;
  };
  const int64_t own = threadIdx.x * Count;
  const int64_t step = blockDim.x * Count;
  await_earlier_kernels();

  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    const int64_t first = row * width;
    Values kept = {};
    const auto for_each = [&](const auto& body) {
      if (own < width) body(own, kept);
#pragma unroll 1
      for (int64_t at = own + step; at < width; at += step) {
        Values values = reinterpret_cast<const Values&>(tensors.sum[first + at]);
        body(at, values);
      }
    };
    float total = 0;
    const auto add = [&](int64_t at) {
      Values values = reinterpret_cast<const Values&>(tensors.x[first + at]);
      const Values added = load(tensors.residual, first + at, 0);
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        values[i] = T(values[i] + added[i]);
        total += values[i];
      }
      return reinterpret_cast<Values&>(tensors.sum[first + at]) = values;
    };
    if (own < width) kept = add(own);
#pragma unroll 1
    for (int64_t at = own + step; at < width; at += step) add(at);

    const float mean = block_mean(total, warp_sums[0]);
    float squares = 0;
    for_each([&](int64_t, const Values& values) {
#pragma unroll
      for (int i = 0; i < Count; ++i) squares = fmaf(values[i] - mean, values[i] - mean, squares);
    });
    const float scale = rsqrtf(block_mean(squares, warp_sums[1]) + eps);
    for_each([&](int64_t at, Values values) {
      const Values gains = load(tensors.weight, at, 1);
      const Values offsets = load(tensors.bias, at, 0);
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        values[i] = T(fmaf((values[i] - mean) * scale, gains[i], offsets[i]));
      }
      reinterpret_cast<Values&>(tensors.normed[first + at]) = values;
    });
  }
}

Status layer_norm_cuda(const LayerNormArgs& args, Context& context) {
  if (args.x.numel() == 0) return Status::success();
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  return visit_float(args.x.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto data = [](const std::optional<TensorView>& tensor) {
      return tensor ? static_cast<const T*>(tensor->data) : nullptr;
    };
    const Tensors<T> all{args.x.as<T>(),  data(args.residual), data(args.weight),
                         data(args.bias), args.normed.as<T>(), args.sum.as<T>()};
    const int64_t width = args.x.size(-1);
    const bool is_wide = width % kWide == 0 && are_aligned(all.x, all.residual, all.weight,
                                                           all.bias, all.normed, all.sum);
    const int64_t threads = round_up(is_wide ? width / kWide : width, kWarpSize);
    return queue.launch(
        {blocks_for(args.x.rows(), 1), dim3(std::min<int64_t>(threads, kMostThreads))},
        is_wide ? layer_norm_kernel<T, kWide> : layer_norm_kernel<T, 1>, all, args.x.rows(), width,
        static_cast<float>(args.eps));
  });
}

}  // namespace

OPKILN_KERNELS(_layer_norm, LayerNormArgs) { op.kernel(Device::kCuda, layer_norm_cuda); }

}  // namespace opkiln::ops
