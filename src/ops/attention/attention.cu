// Which kernels a step takes. That and their grids follow from its shapes alone, so a CUDA graph
// serves every step of those shapes, whatever its runs and pages are.
#include <algorithm>

#include "ops/attention/problem.cuh"

namespace opkiln::ops {
namespace attend {
namespace {

// Up to here, decoding each token of a run costs less than prefill's launches.
constexpr int kMostDecodedTokens = 4;

// A block for each row and a thread for each two features, which adds the splits in their order.
// The bound of one block lets it have the registers to load them all at once.
__global__ void __launch_bounds__(kMaxHeadSize / 2, 1)
    merge_kernel(const Problem problem, bool only_lone) {
  const Splits& splits = problem.splits;
  const int size = problem.shape.size;
  const int feature = min(2 * static_cast<int>(threadIdx.x), size - 2);
  const int64_t first = problem.row_at(blockIdx.x, blockIdx.y) * splits.count;
  await_earlier_kernels();
  int token = blockIdx.x;
  if (only_lone) {
    const FoundRun run = problem.find_token(token, true);
    if (run.tokens == 0) return;
    token = run.first_token;
  }

  const float2 softmax =
      lane() < splits.count ? splits.softmaxes[first + lane()] : float2{kLowest, 0};
  const float* source = splits.mixes + first * size + feature;
  float2 mixes[kMostSplits];
#pragma unroll
  for (int split = 0; split < kMostSplits; ++split) {
    mixes[split] = split < splits.count
                       ? __ldcg(reinterpret_cast<const float2*>(source + split * size))
                       : float2{};
  }
  const float weight = exp2f(softmax.x - warp_max(softmax.x));
  const float factor = problem.normalizer(warp_sum(weight * softmax.y));
  // A split that had no positions has written no mix.
  const unsigned used = __ballot_sync(kAllLanes, softmax.y != 0);
  float2 sum = {};
#pragma unroll
  for (int split = 0; split < kMostSplits; ++split) {
    const float share = __shfl_sync(kAllLanes, weight, split);
    if ((used >> split & 1) == 0) continue;
    sum = {fmaf(share, mixes[split].x, sum.x), fmaf(share, mixes[split].y, sum.y)};
  }
  if (2 * threadIdx.x >= size) return;
  problem.store_pair(problem.row_at(token, blockIdx.y) * size + feature,
                     {sum.x * factor, sum.y * factor});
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
  const auto threads = static_cast<unsigned>(round_up(problem.shape.size / 2, kWarpSize));
  return queue.launch({dim3(tokens, problem.shape.heads), threads}, merge_kernel, problem,
                      only_lone);
}

}  // namespace attend

OPKILN_KERNELS(_attention, AttentionArgs) { op.kernel(Device::kCuda, attend::attention_cuda); }

}  // namespace opkiln::ops
