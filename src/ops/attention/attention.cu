// Which kernels a step takes. That and their grids follow from its shapes alone, so a CUDA graph
// serves every step of those shapes, whatever its runs and pages are.
#include <algorithm>

#include "ops/attention/problem.cuh"

namespace opkiln::ops {
namespace attend {
namespace {

// Up to here, decoding each token of a run costs less than prefill's launches.
constexpr int kMostDecodedTokens = 4;

constexpr int kMergeWarps = 4;
constexpr int kMergeFeatures = 4 * kWarpSize;
constexpr int kSplitsInFlight = 8;

// A warp adds the splits of 128 features of a row, in their order.
__global__ void __launch_bounds__(kMergeWarps* kWarpSize)
    merge_kernel(const Problem problem, bool only_lone) {
  const Splits& splits = problem.splits;
  const int size = problem.shape.size;
  const int head = blockIdx.y * kMergeWarps + threadIdx.x / kWarpSize;
  const int feature = blockIdx.z * kMergeFeatures + 4 * lane();
  const int64_t first = problem.row_at(blockIdx.x, head) * splits.count;
  await_earlier_kernels();
  if (head >= problem.shape.heads) return;
  int token = blockIdx.x;
  if (only_lone) {
    const FoundRun run = problem.find_token(token, true);
    if (run.tokens == 0) return;
    token = run.first_token;
  }

  const float2 softmax =
      lane() < splits.count ? splits.softmaxes[first + lane()] : float2{kLowest, 0};
  const float* source = splits.mixes + first * size + min(feature, size - 4);
  const float peak = warp_max(softmax.x);
  // A split that had no positions has written no mix.
  const float weight = softmax.y == 0 ? 0 : power_of_two(softmax.x - peak);
  float4 sum = {};
#pragma unroll 1
  for (int done = 0; done < splits.count; done += kSplitsInFlight) {
    float shares[kSplitsInFlight];
    float4 mixes[kSplitsInFlight];
#pragma unroll
    for (int i = 0; i < kSplitsInFlight; ++i) {
      shares[i] = __shfl_sync(kAllLanes, weight, done + i);
      const auto* mix = reinterpret_cast<const float4*>(source + (done + i) * size);
      mixes[i] = shares[i] == 0 ? float4{} : __ldcg(mix);
    }
#pragma unroll
    for (int i = 0; i < kSplitsInFlight; ++i) {
      sum = {fmaf(shares[i], mixes[i].x, sum.x), fmaf(shares[i], mixes[i].y, sum.y),
             fmaf(shares[i], mixes[i].z, sum.z), fmaf(shares[i], mixes[i].w, sum.w)};
    }
  }
  const float factor = problem.normalizer(warp_sum(weight * softmax.y));
  problem.store<2>(
      true, problem.row_at(token, head), [&](int i) { return feature + 2 * i; },
      [&](int i) {
        return i == 0 ? float2{sum.x * factor, sum.y * factor}
                      : float2{sum.z * factor, sum.w * factor};
      });
}

Floats floats_of(const std::optional<TensorView>& tensor) {
  return tensor ? Floats{tensor->data, tensor->dtype} : Floats{};
}

Problem problem_of(const AttentionArgs& args) {
  const AttentionShape shape(args);
  Problem problem{shape, DeviceRuns(args.position, shape.tokens)};
  problem.qkv = floats_of(args.qkv);
  problem.query_norm = floats_of(args.query_norm);
  problem.key_norm = floats_of(args.key_norm);
  problem.angles = args.angles.as<float>();
  problem.pairs = static_cast<int>(args.angles.size(2));
  problem.eps = static_cast<float>(args.eps);
  problem.norms_values = args.norms_values;
  problem.only_reads = args.only_reads;
  problem.query_scale = static_cast<float>(args.query_scale);
  problem.key_scale = static_cast<float>(args.key_scale);
  problem.value_scale = static_cast<float>(args.value_scale);
  problem.keys = args.key_cache.data;
  problem.values = args.value_cache.data;
  problem.has_int8_cache = args.has_int8_cache();
  problem.has_aligned_caches = are_aligned(problem.keys, problem.values);
  problem.pages = args.pages ? args.pages->as<int32_t>() : nullptr;
  problem.slots =
      args.pages ? static_cast<int>(std::min<int64_t>(args.pages->size(0), INT32_MAX)) : 1;
  problem.context = static_cast<int>(args.context());
  problem.scale = static_cast<float>(args.scale / args.query_scale / args.key_scale * M_LOG2E);
  problem.soft_cap = static_cast<float>(args.soft_cap.value_or(0) * M_LOG2E);
  problem.query_growth = static_cast<float>(args.query_growth);
  problem.growth_period = static_cast<int>(args.growth_period);
  problem.sinks = args.sinks ? args.sinks->as<float>() : nullptr;
  problem.y = args.y.data;
  return problem;
}

Status attention_cuda(const AttentionArgs& args, Context& context) {
  OPKILN_REQUIRE(args.value_cache.size(1) <= INT32_MAX,
                 "value_cache can have at most 2^31 - 1 positions on CUDA");
  OPKILN_REQUIRE(are_aligned(args.y.data), "y must start at a multiple of 16 bytes on CUDA");
  Problem problem = problem_of(args);
  const auto tokens = static_cast<int>(problem.shape.tokens);
  const int runs = problem.runs.size();
  if (tokens == 0) return Status::success();
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  if (tokens <= std::max(runs, kMostDecodedTokens) && can_decode(problem, tokens)) {
    return decode(queue, problem, tokens);
  }
  problem.parts_lone_tokens = runs > 1 && can_decode(problem, runs);
  OPKILN_TRY(prefill(queue, problem));
  return problem.parts_lone_tokens ? decode(queue, problem, runs) : Status::success();
}

}  // namespace

Status reserve_splits(Context& context, Problem& problem, int tokens, int64_t count) {
  Splits& splits = problem.splits;
  splits.count = static_cast<int>(std::clamp<int64_t>(count, 1, kMostSplits));
  if (splits.count == 1) return Status::success();
  const int64_t rows = int64_t{tokens} * problem.shape.heads * splits.count;
  OPKILN_TRY(context.scratch(splits.mixes, rows * problem.shape.size));
  return context.scratch(splits.softmaxes, rows);
}

Status merge(const Queue& queue, const Problem& problem, int tokens, bool only_lone) {
  if (problem.splits.count == 1) return Status::success();
  const dim3 blocks(tokens, ceil_div(problem.shape.heads, kMergeWarps),
                    ceil_div(problem.shape.size, kMergeFeatures));
  return queue.launch({blocks, kMergeWarps * kWarpSize}, merge_kernel, problem, only_lone);
}

}  // namespace attend

OPKILN_KERNELS(_attention, AttentionArgs) { op.kernel(Device::kCuda, attend::attention_cuda); }

}  // namespace opkiln::ops
