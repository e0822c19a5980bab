// Puts the operands in the form that the kernels need, and chooses a kernel.
#include <cinttypes>

#include "quant/cuda/groups.cuh"
#include "quant/cuda/kernels.cuh"
#include "quant/cuda/matmul.cuh"

namespace opkiln::quant::gpu {
namespace {

constexpr int64_t kMostTokens = int64_t{1} << 30;
constexpr int kPrepareThreads = 512;

struct Activation {
  const void* data;
  DType dtype;
  int depth;
  const int32_t* permutation;

  // Nothing has checked the permutation, so a bad index reads as zero, as the padding does.
  __device__ float at(int64_t token, int k) const {
    if (k >= depth) return 0;
    const int feature = permutation != nullptr ? permutation[k] : k;
    return feature >= 0 && feature < depth ? load_float(data, dtype, token * depth + feature) : 0;
  }
};

// Unlike fmaxf, this keeps a NaN.
__device__ float greater(float a, float b) { return a != a || a > b ? a : b; }

// Every thread of the block gets the same result.
__device__ Rounding find_rounding(const Activation& x, int64_t token) {
  __shared__ float2 ranges[kPrepareThreads / kWarpSize];
  float2 range = {0, 0};
  const auto include = [&](float low, float high) {
    range = {fminf(range.x, low), greater(range.y, high)};
  };
  for (int k = threadIdx.x; k < x.depth; k += kPrepareThreads) {
    const float value = load_float(x.data, x.dtype, token * x.depth + k);
    include(value, value);
  }
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    include(__shfl_xor_sync(kAllLanes, range.x, distance),
            __shfl_xor_sync(kAllLanes, range.y, distance));
  }
  if (threadIdx.x % kWarpSize == 0) ranges[threadIdx.x / kWarpSize] = range;
  __syncthreads();
  for (const float2 other : ranges) include(other.x, other.y);
  return token_rounding(range.x, range.y);
}

// Given `token_scales`, it writes each token as whole numbers, which every dtype holds exactly.
__global__ void __launch_bounds__(kPrepareThreads)
    prepare_kernel(const Activation x, const Input prepared, float* token_scales) {
  await_earlier_kernels();
  const int64_t token = blockIdx.x;
  Rounding rounding = {};
  if (token_scales != nullptr) {
    rounding = find_rounding(x, token);
    if (threadIdx.x == 0 && blockIdx.y == 0) token_scales[token] = rounding.scale;
  }
#pragma unroll 4
  for (int k = blockIdx.y * kPrepareThreads + threadIdx.x; k < prepared.depth;
       k += gridDim.y * kPrepareThreads) {
    float value = x.at(token, k);
    if (token_scales != nullptr) value = rounding.to_int8(value) - rounding.zero;
    store_float(const_cast<void*>(prepared.data), prepared.dtype, token * prepared.depth + k,
                value);
  }
}

// Most activations are used where they lie.
Status prepare(const Queue& queue, const TensorView& x, const PackedWeight& weight,
               const int32_t* permutation, float* token_scales, Input& input) {
  const auto depth = static_cast<int>(x.size(-1));
  input = {x.data, GroupForm(weight).fits(x.dtype) ? x.dtype : DType::kFloat32,
           static_cast<int>(x.rows()), static_cast<int>(round_up(depth, kTileColumns))};
  if (input.dtype == x.dtype && input.depth == depth && is_aligned(x.data) &&
      permutation == nullptr && token_scales == nullptr) {
    return Status::success();
  }
  char* copy = nullptr;
  OPKILN_TRY(queue.context.scratch(copy, x.rows() * input.depth * size_of(input.dtype)));
  input.data = copy;
  const int64_t pieces = std::clamp<int64_t>(queue.features.gpu.multiprocessors / input.tokens, 1,
                                             ceil_div(depth, kPrepareThreads));
  return queue.launch(
      {{static_cast<unsigned>(input.tokens), static_cast<unsigned>(pieces)}, kPrepareThreads},
      prepare_kernel, Activation{x.data, x.dtype, depth, permutation}, input, token_scales);
}

// Only a view into a larger tensor needs the copy.
template <class T>
Status align(Context& context, const T*& data, int64_t bytes) {
  if (is_aligned(data)) return Status::success();
  char* copy = nullptr;
  OPKILN_TRY(context.scratch(copy, bytes));
  OPKILN_TRY(check(cudaMemcpyAsync(copy, data, bytes, cudaMemcpyDeviceToDevice, stream(context)),
                   "copy an unaligned weight"));
  data = reinterpret_cast<const T*>(copy);
  return Status::success();
}

Status align(Context& context, PackedWeight& weight) {
  const int64_t rows = round_up(weight.rows, kTileRows);
  const int64_t groups = rows * weight.groups;
  OPKILN_TRY(align(context, weight.codes, rows * weight.column_tiles * weight.bits * 4));
  OPKILN_TRY(align(context, weight.scales, groups * size_of(weight.scale_dtype)));
  OPKILN_TRY(align(context, weight.offsets, groups * size_of(weight.offset_dtype)));
  OPKILN_TRY(align(context, weight.zeros, groups));
  return align(context, weight.super_scales,
               rows * weight.super_groups * weight.super_factors() * size_of(weight.super_dtype));
}

int most_halves_to_decode(const Features& features, const PackedWeight& weight) {
  if (!features.hopper) return 16;
  // Past four tokens L1 holds the decode kernel back, and a large weight repays wgmma's slow start.
  const int64_t size = int64_t{weight.rows} * weight.columns;
  if (weight.levels != nullptr) return size > 1 << 24 ? 4 : 8;
  return size > 1 << 26 && weight.bits == 4 && GroupForm(weight).is_symmetric ? 4 : 8;
}

// The result when the depth is zero.
__global__ void empty_sums(const Output y) {
  await_earlier_kernels();
  for (int column = threadIdx.x; column < y.columns; column += blockDim.x)
    y.finish(blockIdx.x, column, 0);
}

Status run_kernel(const Queue& queue, const PackedWeight& weight, Direction direction,
                  const Input& x, const Output& y) {
  const bool is_float = x.dtype == DType::kFloat32;
  const int most_to_decode = is_float ? 32 : most_halves_to_decode(queue.features, weight);
  if (direction == Direction::kForward && x.tokens <= most_to_decode && x.segments.count == 0) {
    return matmul_decode(queue, weight, x, y);
  }
  const auto kernel = is_float ? matmul_float : (queue.features.hopper ? matmul_wgmma : matmul_mma);
  return kernel(queue, weight, direction, x, y);
}

Status multiply(Context& context, const TensorView& x, PackedWeight& weight, Direction direction,
                bool rounds_tokens, Output y) {
  OPKILN_REQUIRE(x.rows() <= kMostTokens, "a GPU takes at most %" PRId64 " tokens, got %" PRId64,
                 kMostTokens, x.rows());
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  if (x.size(-1) == 0) return queue.launch({static_cast<unsigned>(y.tokens), 256}, empty_sums, y);

  OPKILN_TRY(align(context, weight));
  float* token_scales = nullptr;
  if (rounds_tokens) OPKILN_TRY(context.scratch(token_scales, y.tokens));
  y.token_scales = token_scales;
  const int32_t* gather = direction == Direction::kForward ? weight.permutation : nullptr;
  Input input;
  OPKILN_TRY(prepare(queue, x, weight, gather, token_scales, input));
  return run_kernel(queue, weight, direction, input, y);
}

Output as_output(const TensorView& y) {
  return {y.data, y.dtype, static_cast<int>(y.rows()), static_cast<int>(y.size(-1))};
}

}  // namespace

Status matmul(Context& context, const TensorView& x, PackedWeight weight,
              const std::optional<TensorView>& bias, Activations activations, const TensorView& y) {
  if (y.numel() == 0) return Status::success();
  Output output = as_output(y);
  if (bias) {
    output.bias = bias->data;
    output.bias_dtype = bias->dtype;
  }
  return multiply(context, x, weight, Direction::kForward,
                  activations == Activations::kInt8PerToken, output);
}

Status matmul_backward(Context& context, const TensorView& grad_y, PackedWeight weight,
                       const TensorView& grad_x) {
  if (grad_x.numel() == 0) return Status::success();
  Output output = as_output(grad_x);
  output.permutation = weight.permutation;
  if (weight.permutation != nullptr) OPKILN_TRY(clear(context, grad_x));
  return multiply(context, grad_y, weight, Direction::kBackward, false, output);
}

Status prepare_input(const Queue& queue, const TensorView& x, const PackedWeight& weight,
                     float* token_scales, Input& input) {
  return prepare(queue, x, weight, weight.permutation, token_scales, input);
}

Status align_weight(Context& context, PackedWeight& weight) { return align(context, weight); }

Status multiply_segments(const Queue& queue, const PackedWeight& weight, const Input& x,
                         const Output& y) {
  return run_kernel(queue, weight, Direction::kForward, x, y);
}

Status clear(Context& context, const TensorView& tensor) {
  return check(
      cudaMemsetAsync(tensor.data, 0, tensor.numel() * size_of(tensor.dtype), stream(context)),
      "clear the result");
}

}  // namespace opkiln::quant::gpu
