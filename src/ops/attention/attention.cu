// Three kernels: one rotates and writes the cache, one attends, and one merges the splits if there
// are several. Their grids don't depend on the position, so a CUDA graph serves every step.
#include <algorithm>
#include <cmath>

#include "ops/attention/attend.cuh"
#include "ops/attention/decode.cuh"
#include "ops/attention/rotary_angles.h"

namespace opkiln::ops {
namespace {

using namespace attend;

constexpr int kMostSplits = kWarpSize;
constexpr int kMostFeatures = 256;  // Of a head.

__global__ void __launch_bounds__(kThreads)
    angles_kernel(int64_t count, int64_t pairs, const int64_t* position, const float* frequencies,
                  float gain, float* angles) {
  await_earlier_kernels();
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < count;
       index += int64_t{gridDim.x} * kThreads) {
    write_angle(index, pairs, *position, frequencies, gain, angles);
  }
}

Status rotary_angles_cuda(const RotaryAnglesArgs& args, Context& context) {
  const int64_t pairs = args.frequencies.size(0);
  const int64_t count = args.tokens.size(0) * pairs;
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  return queue.launch({blocks_for(count, kThreads), kThreads}, angles_kernel, count, pairs,
                      args.position.as<int64_t>(), args.frequencies.as<float>(),
                      static_cast<float>(args.gain), args.angles.as<float>());
}

struct Gains {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;

  explicit Gains(const std::optional<TensorView>& tensor) {
    if (!tensor) return;
    data = tensor->data;
    dtype = tensor->dtype;
  }
};

struct Rotation {
  const void* qkv;
  const float* angles;
  Gains query_norm;
  Gains key_norm;
  float eps;
  float query_scale;
  float key_scale;
};

// A warp for each head of each token. A lane has features d and d + size / 2, for a few d.
template <class T>
__global__ void __launch_bounds__(kThreads)
    rotate_kernel(const Problem problem, const Rotation rotation) {
  constexpr int kPairs = kMostFeatures / 2 / kWarpSize;
  const AttentionShape& shape = problem.shape;
  const int64_t token = blockIdx.x;
  const int head = blockIdx.y * kWarps + threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int half = shape.size / 2;
  if (token == 0 && suits_decode(problem)) {
    prefetch_first_blocks(problem, head * kWarpSize + lane, gridDim.y * kThreads);
  }
  await_earlier_kernels();
  if (head >= shape.heads + 2 * shape.key_heads) return;

  const int64_t start = *problem.position;
  const T* input = static_cast<const T*>(rotation.qkv) + shape.input_at(token, head);
  const float* angles = rotation.angles + token * shape.size;
  float2 pairs[kPairs];
  float2 cos_sin[kPairs];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    const int d = min(lane + i * kWarpSize, half - 1);
    pairs[i] = {input[d], input[half + d]};
    cos_sin[i] = {angles[d], angles[half + d]};
    if (lane + i * kWarpSize < half) squares += pairs[i].x * pairs[i].x + pairs[i].y * pairs[i].y;
  }

  const bool is_query = head < shape.heads;
  const bool is_value = head >= shape.heads + shape.key_heads;
  if (!shape.fits(start)) {
    for (int d = lane; is_query && d < shape.size; d += kWarpSize) {
      static_cast<T*>(problem.y)[(token * shape.heads + head) * shape.size + d] = T(0.0F);
    }
    return;
  }
  Float16* target =
      is_query ? problem.queries + shape.query_at(token, head)
      : is_value
          ? problem.values + shape.value_at(head - shape.heads - shape.key_heads, start + token)
          : problem.keys + shape.key_at(head - shape.heads, start + token);
  const int stride = is_query || is_value ? 1 : kKeyBlock;
  const Gains gains = is_query ? rotation.query_norm : rotation.key_norm;
  const bool is_normed = !is_value && gains.data != nullptr;
  const float scale = is_normed ? rsqrtf(warp_sum(squares) / shape.size + rotation.eps) : 1;
  const float stored_scale = is_query   ? rotation.query_scale
                             : is_value ? problem.value_scale
                                        : rotation.key_scale;
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    const int d = lane + i * kWarpSize;
    if (d >= half) break;
    float2 x = pairs[i];
    if (is_normed) {
      x = {x.x * scale * load_float(gains.data, gains.dtype, d),
           x.y * scale * load_float(gains.data, gains.dtype, half + d)};
    }
    const auto [cosine, sine] = cos_sin[i];
    if (!is_value) x = {x.x * cosine - x.y * sine, x.y * cosine + x.x * sine};
    target[d * stride] = Float16(x.x * stored_scale);
    target[(half + d) * stride] = Float16(x.y * stored_scale);
  }
}

// A block for each row and a thread for each feature, which adds the splits in their order. The
// bound of one block lets it have the registers to load them all at once.
__global__ void __launch_bounds__(kMostFeatures, 1)
    merge_kernel(const Problem problem, int tile_positions) {
  const AttentionShape& shape = problem.shape;
  const int row = blockIdx.x;
  const int key_head = blockIdx.y;
  const int lane = threadIdx.x % kWarpSize;
  const int feature = min(static_cast<int>(threadIdx.x), shape.size - 1);
  const int64_t start = __ldcg(problem.position);  // Final by now, as in decode_kernel.
  if (!shape.fits(start)) return await_earlier_kernels();
  const int used =
      Span(problem, static_cast<int>(start), row / kBlockRows * kBlockRows, tile_positions).used;
  const int64_t first = problem.split_at(key_head, row, 0);
  const float* source = problem.mixes + first * shape.size + feature;
  int64_t target = shape.output_at(key_head, row) + feature;
  asm volatile("" : "+l"(source), "+l"(target));  // Keeps their divisions ahead of the wait.
  await_earlier_kernels();

  const float2 softmax = lane < used ? problem.softmaxes[first + lane] : float2{-INFINITY, 0};
  float mixes[kMostSplits];
#pragma unroll
  for (int split = 0; split < kMostSplits; ++split) {
    mixes[split] = split < used ? __ldcg(source + split * shape.size) : 0;
  }
  const float weight = exp2f(softmax.x - warp_max(softmax.x));
  const float total = warp_sum(weight * softmax.y) * problem.value_scale;
  float sum = 0;
#pragma unroll
  for (int split = 0; split < kMostSplits; ++split) {
    sum = fmaf(__shfl_sync(kAllLanes, weight, split), mixes[split], sum);
  }
  if (threadIdx.x < shape.size) store_float(problem.y, problem.dtype, target, sum / total);
}

template <int Size>
Status attend_and_merge(const Queue& queue, Problem problem) {
  const AttentionShape& shape = problem.shape;
  const bool is_decode = suits_decode(problem);
  const int positions = is_decode ? kKeyBlock : Tile<Size>::kPositions;
  const int64_t row_blocks = ceil_div(shape.rows(), kBlockRows);
  // Full blocks of rows make large partial results, so they split only until all have work.
  const bool is_light = !is_decode && shape.rows() <= kWarpRows;
  const int blocks_wanted = queue.features.gpu.multiprocessors * (is_light ? 2 : 1);
  const int64_t most_tiles =
      ceil_div(std::min(shape.capacity, shape.window + shape.tokens), positions);
  problem.splits =
      static_cast<int>(std::clamp<int64_t>(blocks_wanted / (row_blocks * shape.key_heads), 1,
                                           std::min<int64_t>(most_tiles, kMostSplits)));
  if (problem.splits > 1) {
    const int64_t count = shape.key_heads * shape.rows() * problem.splits;
    OPKILN_TRY(queue.context.scratch(problem.mixes, count * shape.size));
    OPKILN_TRY(queue.context.scratch(problem.softmaxes, count));
  }
  if (is_decode) {
    OPKILN_TRY(queue.launch({dim3(shape.key_heads, problem.splits), kDecodeWarps * kWarpSize,
                             kDecodeWarps * sizeof(Share<Size>)},
                            decode_kernel<Size>, problem));
  } else {
    OPKILN_TRY(queue.launch(
        {dim3(row_blocks, shape.key_heads, problem.splits), kThreads, 2 * sizeof(Tile<Size>)},
        attend_kernel<Size>, problem));
  }
  if (problem.splits == 1) return Status::success();
  const auto threads = static_cast<unsigned>(round_up(shape.size, kWarpSize));
  return queue.launch({dim3(shape.rows(), shape.key_heads), threads}, merge_kernel, problem,
                      positions);
}

Status attention_cuda(const AttentionArgs& args, Context& context) {
  const AttentionShape shape(args);
  OPKILN_REQUIRE(!args.pages && !args.sinks && !args.soft_cap && !args.norms_values &&
                     !args.only_reads && args.query_growth == 0,
                 "pages and the arguments after it have no CUDA kernel");
  OPKILN_REQUIRE(!args.has_int8_cache(), "key_cache must be float16 on CUDA");
  OPKILN_REQUIRE(shape.size <= kMostFeatures && 2 * args.angles.size(2) == shape.size,
                 "on CUDA, angles must turn whole heads of at most %d features", kMostFeatures);
  if (shape.tokens == 0) return Status::success();
  Problem problem{shape,
                  args.position.as<int64_t>(),
                  nullptr,
                  args.key_cache.as<Float16>(),
                  args.value_cache.as<Float16>(),
                  args.y.data,
                  args.y.dtype,
                  static_cast<float>(args.scale / args.query_scale / args.key_scale * M_LOG2E),
                  static_cast<float>(args.value_scale)};
  problem.has_aligned_caches = are_aligned(problem.keys, problem.values);
  OPKILN_TRY(context.scratch(problem.queries, args.y.numel()));
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));

  const Rotation rotation{args.qkv.data,
                          args.angles.as<float>(),
                          Gains(args.query_norm),
                          Gains(args.key_norm),
                          static_cast<float>(args.eps),
                          static_cast<float>(args.query_scale),
                          static_cast<float>(args.key_scale)};
  auto* rotate =
      visit_float(args.qkv.dtype, [](auto zero) { return &rotate_kernel<decltype(zero)>; });
  const dim3 blocks(shape.tokens, ceil_div(shape.heads + 2 * shape.key_heads, kWarps));
  OPKILN_TRY(queue.launch({blocks, kThreads}, rotate, problem, rotation));
  if (shape.size <= 64) return attend_and_merge<64>(queue, problem);
  return shape.size <= 128 ? attend_and_merge<128>(queue, problem)
                           : attend_and_merge<256>(queue, problem);
}

}  // namespace

OPKILN_KERNELS(_rotary_angles, RotaryAnglesArgs) { op.kernel(Device::kCuda, rotary_angles_cuda); }

OPKILN_KERNELS(_attention, AttentionArgs) { op.kernel(Device::kCuda, attention_cuda); }

}  // namespace opkiln::ops
