#include "kernels/cuda/features.cuh"
#include "ops/glue/glue.h"
#include "ops/runs.h"

namespace opkiln::ops {
namespace {

using namespace opkiln::cuda;

constexpr int kThreads = 256;

__device__ float value_at(const TensorView& tensor, int64_t index) {
  return load_float(tensor.data, tensor.dtype, index);
}

// Each of these gives one element of its op's result.
__device__ float element(const TakeRowsArgs& args, int64_t index) {
  const int64_t width = args.x.sizes[1];
  const int64_t row = args.indices.as<int64_t>()[index / width];
  return row >= 0 && row < args.x.sizes[0] ? value_at(args.x, row * width + index % width) : 0;
}

__device__ float element(const TakeColumnsArgs& args, int64_t index) {
  return value_at(args.x, index / args.count * args.x.size(-1) + args.first + index % args.count);
}

__device__ float element(const ConcatenateArgs& args, int64_t index) {
  const int64_t left = args.left.size(-1);
  const int64_t right = args.right.size(-1);
  const int64_t row = index / (left + right);
  const int64_t column = index % (left + right);
  return column < left ? value_at(args.left, row * left + column)
                       : value_at(args.right, row * right + column - left);
}

__device__ float element(const AddArgs& args, int64_t index) {
  return value_at(args.left, index) + value_at(args.right, index);
}

__device__ float element(const ScaleArgs& args, int64_t index) {
  return value_at(args.x, index) * static_cast<float>(args.factor);
}

template <class Args>
__global__ void __launch_bounds__(kThreads)
    fill_kernel(const __grid_constant__ Args args, void* y, DType dtype, int64_t count) {
  await_earlier_kernels();
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < count;
       index += int64_t{gridDim.x} * kThreads) {
    store_float(y, dtype, index, element(args, index));
  }
}

template <class Args, TensorView Args::*Result>
Status fill(const Args& args, Context& context) {
  const TensorView& y = args.*Result;
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  return queue.launch({blocks_for(y.numel(), kThreads), kThreads}, fill_kernel<Args>, args, y.data,
                      y.dtype, y.numel());
}

__global__ void __launch_bounds__(kThreads)
    take_runs_kernel(const __grid_constant__ TakeRunsArgs args) {
  await_earlier_kernels();
  const int64_t count = args.tokens.sizes[0];
  const bool is_lone = args.position.rank == 1;
  for (int64_t at = threadIdx.x; at < args.rows.sizes[0]; at += kThreads) {
    int64_t row = args.rows.as<int64_t>()[at];
    const bool is_there = row >= 0 && row < count;
    args.kept.as<int64_t>()[at] = is_there ? args.tokens.as<int64_t>()[row] : 0;
    Run own{-1, 0, 1};
    for (int64_t index = 0; is_there && row >= 0 && index < args.position.sizes[0]; ++index) {
      const Run run = is_lone ? Run{0, *args.position.as<int64_t>(), count}
                              : static_cast<const Run*>(args.position.data)[index];
      if (row < run.tokens) own = {run.slot, run.position + row, 1};
      row -= max(run.tokens, int64_t{0});
    }
    static_cast<Run*>(args.runs.data)[at] = own;
  }
}

Status take_runs_cuda(const TakeRunsArgs& args, Context& context) {
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  return queue.launch({1, kThreads}, take_runs_kernel, args);
}

}  // namespace

OPKILN_KERNELS(_take_runs, TakeRunsArgs) { op.kernel(Device::kCuda, take_runs_cuda); }

OPKILN_KERNELS(_take_columns, TakeColumnsArgs) {
  op.kernel(Device::kCuda, fill<TakeColumnsArgs, &TakeColumnsArgs::y>);
}

OPKILN_KERNELS(_take_rows, TakeRowsArgs) {
  op.kernel(Device::kCuda, fill<TakeRowsArgs, &TakeRowsArgs::rows>);
}

OPKILN_KERNELS(_concatenate, ConcatenateArgs) {
  op.kernel(Device::kCuda, fill<ConcatenateArgs, &ConcatenateArgs::y>);
}

OPKILN_KERNELS(_add, AddArgs) { op.kernel(Device::kCuda, fill<AddArgs, &AddArgs::y>); }

OPKILN_KERNELS(_scale, ScaleArgs) { op.kernel(Device::kCuda, fill<ScaleArgs, &ScaleArgs::y>); }

}  // namespace opkiln::ops
