// The product in float32, with the CPU's weights and no tensor cores.
#include "quant/cuda/codes.cuh"
#include "quant/cuda/kernels.cuh"

namespace opkiln::quant::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kOutputs = 64;
constexpr int kTokens = 128;
constexpr int kDepth = kTileColumns;
constexpr int kThreadTokens = kTokens * kOutputs / 4 / kThreads;

// Inlined for each sum, its branches would take most of this file's time to compile.
__device__ __noinline__ void finish_four(const Output& y, int64_t token, int column, float4 sums) {
  y.finish_four(token, column, sums);
}

// Each thread unpacks eight weights, and computes four outputs for kThreadTokens tokens.
template <Direction Way>
__global__ void __launch_bounds__(kThreads, 2)
    float_kernel(const PackedWeight weight, const Input x, const __grid_constant__ Output y,
                 int output_blocks) {
  __shared__ __align__(16) float weights[kDepth][kOutputs];
  __shared__ float4 inputs[kTokens][kDepth / 4 + 1];
  constexpr bool kIsForward = Way == Direction::kForward;
  constexpr int kPatchRows = kIsForward ? kOutputs : kDepth;
  const int first_output = blockIdx.x % output_blocks * kOutputs;
  const TokenBlock work = x.segments.find<kTokens>(blockIdx.x / output_blocks, x.tokens);
  if (work.tokens == 0) return;
  const int64_t first_token = work.first_token;
  const int output = threadIdx.x % (kOutputs / 4) * 4;
  const int token = threadIdx.x / (kOutputs / 4) * kThreadTokens;
  float sums[kThreadTokens][4] = {};
  await_earlier_kernels();

  for (int first = 0; first < x.depth; first += kDepth) {
    const int row = threadIdx.x % kPatchRows;
    const int column = threadIdx.x / kPatchRows * 8;
    const int weight_row = (kIsForward ? work.first_row + first_output : first) + row;
    const int weight_column = (kIsForward ? first : first_output) + column;
    float values[8] = {};
    if (weight_row < weight.rows && weight_column < weight.columns) {
      read_exact(weight, weight_row, weight_column, values);
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < 8; ++k)
      (kIsForward ? weights[column + k][row] : weights[row][column + k]) = values[k];
#pragma unroll
    for (int i = 0; i < kTokens * kDepth / 4; i += kThreads) {
      const int m = (i + threadIdx.x) / (kDepth / 4);
      const int quad = threadIdx.x % (kDepth / 4);
      const float* source = static_cast<const float*>(x.data) +
                            min(first_token + m, int64_t{x.tokens - 1}) * x.depth + first;
      inputs[m][quad] = reinterpret_cast<const float4*>(source)[quad];
    }
    __syncthreads();

    // Short sums, so that rounding errors grow slowly with the depth.
    float parts[kThreadTokens][4] = {};
#pragma unroll 4
    for (int k = 0; k < kDepth; ++k) {
      const float4 four = *reinterpret_cast<const float4*>(&weights[k][output]);
      const float row_weights[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < kThreadTokens * 4; ++i) {
        const float input = reinterpret_cast<const float*>(inputs[token + i / 4])[k];
        parts[i / 4][i % 4] = fmaf(input, row_weights[i % 4], parts[i / 4][i % 4]);
      }
    }
#pragma unroll
    for (int i = 0; i < kThreadTokens * 4; ++i) sums[i / 4][i % 4] += parts[i / 4][i % 4];
  }
#pragma unroll
  for (int m = 0; m < kThreadTokens; ++m) {
    if (token + m >= work.tokens) return;
    finish_four(y, first_token + token + m, first_output + output,
                {sums[m][0], sums[m][1], sums[m][2], sums[m][3]});
  }
}

}  // namespace

Status matmul_float(const Queue& queue, const PackedWeight& weight, Direction direction,
                    const Input& x, const Output& y) {
  const auto output_blocks = static_cast<int>(ceil_div(y.columns, kOutputs));
  const auto blocks = static_cast<unsigned>(output_blocks * x.segments.blocks(x.tokens, kTokens));
  const auto kernel = direction == Direction::kForward ? float_kernel<Direction::kForward>
                                                       : float_kernel<Direction::kBackward>;
  return queue.launch({blocks, kThreads}, kernel, weight, x, y, output_blocks);
}

}  // namespace opkiln::quant::gpu
