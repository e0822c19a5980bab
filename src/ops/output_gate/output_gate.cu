#include "kernels/cuda/features.cuh"
#include "kernels/cuda/vectors.cuh"
#include "ops/output_gate/output_gate.h"

namespace opkiln::ops {
namespace {

using namespace opkiln::cuda;

constexpr int kThreads = 128;
constexpr int kWide = 4;

// Sizes are in units of what a thread moves.
struct Split {
  const void* projected;
  void* qkv;
  void* gates;
  int64_t rows;
  int64_t width;
  int head_size;
  int gates_width;
};

// The grid is [column block][row].
template <class Unit>
__global__ void __launch_bounds__(kThreads) split_gates_kernel(const Split split) {
  const int64_t column = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  bool is_gate = false;
  int64_t place = column - split.gates_width;
  if (column < 2 * split.gates_width) {
    const int half = static_cast<int>(column) / split.head_size;
    is_gate = half % 2 == 1;
    place = column - (half + 1) / 2 * split.head_size;
  }
  Unit* target = static_cast<Unit*>(is_gate ? split.gates : split.qkv) + place;
  const int64_t pitch = is_gate ? split.gates_width : split.width - split.gates_width;
  await_earlier_kernels();
  for (int64_t row = blockIdx.y; row < split.rows && column < split.width; row += gridDim.y) {
    target[row * pitch] = static_cast<const Unit*>(split.projected)[row * split.width + column];
  }
}

Status split_gates_cuda(const SplitGatesArgs& args, Context& context) {
  const int64_t element = size_of(args.projected.dtype);
  const int64_t head = args.head_size * element;
  const int64_t width = args.projected.size(1) * element;
  const bool is_wide = head % sizeof(uint4) == 0 && width % sizeof(uint4) == 0 &&
                       are_aligned(args.projected.data, args.qkv.data, args.gates.data);
  const int64_t unit = is_wide ? sizeof(uint4) : sizeof(uint16_t);
  const Split split{args.projected.data,
                    args.qkv.data,
                    args.gates.data,
                    args.qkv.size(0),
                    width / unit,
                    static_cast<int>(head / unit),
                    static_cast<int>(args.heads * head / unit)};
  const dim3 blocks(ceil_div(split.width, kThreads), std::min<int64_t>(split.rows, UINT16_MAX));
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  return queue.launch({blocks, kThreads},
                      is_wide ? split_gates_kernel<uint4> : split_gates_kernel<uint16_t>, split);
}

template <class T, int Count>
__global__ void __launch_bounds__(kThreads)
    sigmoid_gate_kernel(const void* x, const void* gates, void* y, int64_t vectors) {
  using Values = Vector<T, Count>;
  await_earlier_kernels();
  for (int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x; at < vectors;
       at += int64_t{gridDim.x} * kThreads) {
    const Values own = static_cast<const Values*>(gates)[at];
    Values values = static_cast<const Values*>(x)[at];
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = T(__fdividef(values[i], 1 + expf(-own[i])));
    static_cast<Values*>(y)[at] = values;
  }
}

Status sigmoid_gate_cuda(const SigmoidGateArgs& args, Context& context) {
  const bool is_wide =
      args.y.numel() % kWide == 0 && are_aligned(args.x.data, args.gates.data, args.y.data);
  auto* kernel = visit_float(args.y.dtype, [&](auto zero) {
    using T = decltype(zero);
    return is_wide ? sigmoid_gate_kernel<T, kWide> : sigmoid_gate_kernel<T, 1>;
  });
  const int64_t vectors = args.y.numel() / (is_wide ? kWide : 1);
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  return queue.launch({blocks_for(vectors, kThreads), kThreads}, kernel, args.x.data,
                      args.gates.data, args.y.data, vectors);
}

}  // namespace

OPKILN_KERNELS(_split_gates, SplitGatesArgs) { op.kernel(Device::kCuda, split_gates_cuda); }

OPKILN_KERNELS(_sigmoid_gate, SigmoidGateArgs) { op.kernel(Device::kCuda, sigmoid_gate_cuda); }

}  // namespace opkiln::ops
