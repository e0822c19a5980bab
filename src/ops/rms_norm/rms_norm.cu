// A block for each row. In decode there is one row and the time is all latency, so a thread loads
// everything at once and keeps its first vector in registers across the sum.
#include <algorithm>

#include "kernels/cuda/features.cuh"
#include "kernels/cuda/vectors.cuh"
#include "ops/rms_norm/rms_norm.h"

namespace opkiln::ops {
namespace {

using namespace opkiln::cuda;

constexpr int kMostThreads = 1024;
constexpr int kWide = 8;

struct Rows {
  const void* x;
  const void* residual;
  const void* weight;
  void* normed;
  void* sum;
  int64_t count;
  int64_t width;
  float eps;
};

__device__ float block_sum(float value) {
  __shared__ float warp_sums[kMostThreads / kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  value = warp_sum(value);
  if (lane == 0) warp_sums[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return warp_sum(lane < blockDim.x / kWarpSize ? warp_sums[lane] : 0);
}

template <class T, class Weight, int Count>
__global__ void __launch_bounds__(kMostThreads) rms_norm_kernel(const Rows rows) {
  using Values = Vector<T, Count>;
  using Gains = Vector<Weight, Count>;
  const int64_t vectors = rows.width / Count;
  const auto* gains = static_cast<const Gains*>(rows.weight);
  if (threadIdx.x < vectors) asm volatile("prefetch.global.L2 [%0];" ::"l"(gains + threadIdx.x));
  await_earlier_kernels();

  for (int64_t row = blockIdx.x; row < rows.count; row += gridDim.x) {
    Values* sums = static_cast<Values*>(rows.sum) + row * vectors;
    float squares = 0;
    const auto add = [&](int64_t at) {
      Values sum = static_cast<const Values*>(rows.x)[row * vectors + at];
      Values added = {};
      if (rows.residual != nullptr)
        added = static_cast<const Values*>(rows.residual)[row * vectors + at];
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        sum[i] = T(sum[i] + added[i]);
        squares = fmaf(sum[i], sum[i], squares);
      }
      return sums[at] = sum;
    };
    Gains first_gains = {};
    Values first_sum = {};
    if (threadIdx.x < vectors) {
      first_gains = gains[threadIdx.x];
      first_sum = add(threadIdx.x);
    }
    for (int64_t at = threadIdx.x + blockDim.x; at < vectors; at += blockDim.x) add(at);

    const float scale = rsqrtf(block_sum(squares) / static_cast<float>(rows.width) + rows.eps);
    const auto normalize = [&](int64_t at, Values values, Gains gain) {
#pragma unroll
      for (int i = 0; i < Count; ++i) values[i] = T(values[i] * scale * gain[i]);
      static_cast<Values*>(rows.normed)[row * vectors + at] = values;
    };
    if (threadIdx.x < vectors) normalize(threadIdx.x, first_sum, first_gains);
    for (int64_t at = threadIdx.x + blockDim.x; at < vectors; at += blockDim.x) {
      normalize(at, sums[at], gains[at]);
    }
    __syncthreads();
  }
}

}  // namespace

Status rms_norm_cuda(const RmsNormArgs& args, Context& context) {
  if (args.x.numel() == 0) return Status::success();
  const Rows rows{args.x.data,      args.residual ? args.residual->data : nullptr,
                  args.weight.data, args.normed.data,
                  args.sum.data,    args.x.rows(),
                  args.x.size(-1),  static_cast<float>(args.eps)};
  const bool is_wide = rows.width % kWide == 0 &&
                       are_aligned(rows.x, rows.residual, rows.weight, rows.normed, rows.sum);
  auto* kernel = visit_float(args.x.dtype, [&](auto value) {
    return visit_float(args.weight.dtype, [&](auto weight) {
      using T = decltype(value);
      using Weight = decltype(weight);
      return is_wide ? rms_norm_kernel<T, Weight, kWide> : rms_norm_kernel<T, Weight, 1>;
    });
  });
  const int64_t vectors = is_wide ? rows.width / kWide : rows.width;
  const auto threads =
      static_cast<unsigned>(std::min<int64_t>(round_up(vectors, kWarpSize), kMostThreads));
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  return queue.launch({blocks_for(rows.count, 1), threads}, kernel, rows);
}

OPKILN_KERNELS(_rms_norm, RmsNormArgs) { op.kernel(Device::kCuda, rms_norm_cuda); }

}  // namespace opkiln::ops
