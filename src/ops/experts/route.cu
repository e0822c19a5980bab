// A block finds the logits of 16 experts for a few tokens, and then a warp chooses for each token.
// Where a cluster can hold all the experts, that is one launch.
//
// A logit is summed in one order whatever the batch, since its last bit can choose another expert.
#include <cinttypes>

#include "kernels/cuda/hopper.cuh"
#include "kernels/cuda/vectors.cuh"
#include "ops/experts/experts.cuh"

namespace opkiln::ops::gpu {
namespace {

constexpr int kBlockExperts = 16;
constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kWide = 8;
constexpr int kWarpExperts = 4 * kWarpSize;

static_assert(kMostClusterBlocks * kBlockExperts <= kWarpExperts);

struct Router {
  const void* x;
  const void* weight;
  DType x_dtype;
  DType weight_dtype;
  Addend bias;
  int64_t tokens;
  int64_t depth;
  int count;
  int tiles;  // Of kBlockExperts.
  int top_k;
  Scoring scoring;
  const float* expert_scales;
  int64_t* experts;
  float* shares;
  float* logits = nullptr;  // [tokens, tiles * kBlockExperts], if a second kernel chooses.
};

// Ranks order the experts as their logits do, with the lower index ahead of its equal. NaN is
// first.
__device__ uint64_t rank_of(float logit, int expert) {
  const uint32_t bits = __float_as_uint(logit + 0.0F);
  const uint32_t ordered = bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
  return uint64_t{ordered} << 32 | static_cast<uint32_t>(INT32_MAX - expert);
}

__device__ float logit_of(uint32_t ordered) {
  return __uint_as_float(ordered >> 31 != 0 ? ordered & 0x7fffffffU : ~ordered);
}

// For a whole warp. read(expert) gives four logits from there on.
template <class Read>
__device__ void choose(const Router& router, int64_t token, const Read& read) {
  const int lane = threadIdx.x % kWarpSize;
  const float4 held = 4 * lane < router.count ? read(4 * lane) : float4{};
  const auto for_each_logit = [&](const auto& body) {
    const auto visit = [&](float4 four, int first) {
      const float logits[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i < router.count) body(logits[i], first + i);
      }
    };
    visit(held, 4 * lane);
#pragma unroll 1
    for (int first = kWarpExperts + 4 * lane; first < router.count; first += kWarpExperts) {
      visit(read(first), first);
    }
  };

  int64_t* experts = router.experts + token * router.top_k;
  float* shares = router.shares + token * router.top_k;
  uint64_t last = UINT64_MAX;
  float own = 0;  // A lane's later logits wait in `shares`.
#pragma unroll 1
  for (int j = 0; j < router.top_k; ++j) {
    uint64_t best = 0;
    for_each_logit([&](float logit, int expert) {
      const uint64_t rank = rank_of(logit, expert);
      if (rank < last && rank > best) best = rank;
    });
    const uint32_t high = __reduce_max_sync(kAllLanes, static_cast<uint32_t>(best >> 32));
    const uint32_t low =
        __reduce_max_sync(kAllLanes, best >> 32 == high ? static_cast<uint32_t>(best) : 0U);
    last = uint64_t{high} << 32 | low;
    if (j % kWarpSize == lane) experts[j] = INT32_MAX - low;
    if (j == lane) own = logit_of(high);
    if (j > lane && j % kWarpSize == lane) shares[j] = logit_of(high);
  }

  const auto chosen = [&](int j) { return j == lane ? own : shares[j]; };
  const float peak = __shfl_sync(kAllLanes, own, 0);
  float total = 0;
  if (router.scoring == Scoring::kSoftmax) {
    for_each_logit([&](float logit, int /*expert*/) { total += expf(logit - peak); });
  } else {
#pragma unroll 1
    for (int j = lane; j < router.top_k; j += kWarpSize) total += expf(chosen(j) - peak);
  }
  total = warp_sum(total);
#pragma unroll 1
  for (int j = lane; j < router.top_k; j += kWarpSize) {
    const float share = router.scoring == Scoring::kSigmoid ? 1 / (1 + expf(-chosen(j)))
                                                            : expf(chosen(j) - peak) / total;
    shares[j] = router.expert_scales != nullptr ? share * router.expert_scales[experts[j]] : share;
  }
}

// Both operands are of T, in whole vectors. A lane takes eight neighbouring columns, since a tensor
// core doesn't mind which meet in a product, and the warps share the depth.
template <class T, int Tokens>
struct HalfLogits {
  static constexpr int kTokens = Tokens;

  // Thread kBlockExperts * token + expert gets that logit.
  __device__ static float find(const Router& router, int64_t first_token, int first_expert) {
    constexpr int kAtOnce = Tokens == 8 ? 4 : 2;
    __shared__ float warp_sums[kWarps][Tokens][kBlockExperts];
    const int g = threadIdx.x % kWarpSize / 4;
    const int t = threadIdx.x % 4;
    const int warp = threadIdx.x / kWarpSize;
    const int64_t vectors = router.depth / kWide;
    const auto load = [&](const void* data, int64_t row, int64_t rows, int64_t at) {
      const bool is_inside = row < rows && at < vectors;
      return is_inside ? static_cast<const uint4*>(data)[row * vectors + at] : uint4{};
    };
    float sums[Tokens / 8][4] = {};
#pragma unroll 1
    for (int64_t first = 4 * warp; first < vectors; first += 4 * kWarps * kAtOnce) {
      uint4 weights[kAtOnce][2];
      uint4 inputs[kAtOnce][Tokens / 8];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int64_t at = first + 4 * kWarps * i + t;
#pragma unroll
        for (int h = 0; h < 2; ++h)
          weights[i][h] = load(router.weight, first_expert + g + 8 * h, router.count, at);
#pragma unroll
        for (int m = 0; m < Tokens / 8; ++m)
          inputs[i][m] = load(router.x, first_token + 8 * m + g, router.tokens, at);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint4(&w)[2] = weights[i];
#pragma unroll
        for (int m = 0; m < Tokens / 8; ++m) {
          mma<T>(sums[m], {{w[0].x, w[1].x, w[0].y, w[1].y}}, inputs[i][m].x, inputs[i][m].y);
          mma<T>(sums[m], {{w[0].z, w[1].z, w[0].w, w[1].w}}, inputs[i][m].z, inputs[i][m].w);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < Tokens / 2; ++i) {
      warp_sums[warp][i / 4 * 8 + 2 * t + i % 2][g + i / 2 % 2 * 8] = sums[i / 4][i % 4];
    }
    __syncthreads();
    float sum = 0;
#pragma unroll
    for (const auto& other : warp_sums) {
      sum += other[threadIdx.x / kBlockExperts % Tokens][threadIdx.x % kBlockExperts];
    }
    return sum;
  }
};

// For any dtypes, sizes and alignment. A warp has one expert.
struct FloatLogits {
  static constexpr int kTokens = 4;

  __device__ static float find(const Router& router, int64_t first_token, int first_expert) {
    __shared__ float logits[kTokens][kBlockExperts];
    const int warp = threadIdx.x / kWarpSize;
    const int64_t expert = min(first_expert + warp, router.count - 1);
#pragma unroll 1
    for (int m = 0; m < kTokens && first_token + m < router.tokens; ++m) {
      float sum = 0;
#pragma unroll 4
      for (int64_t k = threadIdx.x % kWarpSize; k < router.depth; k += kWarpSize) {
        sum = fmaf(load_float(router.weight, router.weight_dtype, expert * router.depth + k),
                   load_float(router.x, router.x_dtype, (first_token + m) * router.depth + k), sum);
      }
      sum = warp_sum(sum);
      if (threadIdx.x % kWarpSize == 0) logits[m][warp] = sum;
    }
    __syncthreads();
    return logits[threadIdx.x / kBlockExperts % kTokens][threadIdx.x % kBlockExperts];
  }
};

template <class Logits>
__global__ void __launch_bounds__(kThreads) route_kernel(const Router router) {
  __shared__ __align__(16) float logits[Logits::kTokens][kBlockExperts];
  const int tile = blockIdx.x % router.tiles;
  const int first_expert = tile * kBlockExperts;
  const int64_t first_token = int64_t{blockIdx.x / router.tiles} * Logits::kTokens;
  const auto tokens = static_cast<int>(min(router.tokens - first_token, int64_t{Logits::kTokens}));
  const int64_t row_bytes = router.depth * size_of(router.weight_dtype);
  const char* row =
      static_cast<const char*>(router.weight) + (first_expert + threadIdx.x) * row_bytes;
  if (first_token == 0 && threadIdx.x < min(kBlockExperts, router.count - first_expert) &&
      (reinterpret_cast<uintptr_t>(row) | row_bytes) % 16 == 0 && row_bytes > 0) {
    prefetch(row, static_cast<int>(min(row_bytes, int64_t{1} << 16)));
  }
  await_earlier_kernels();

  const int expert = first_expert + threadIdx.x % kBlockExperts;
  const int token = threadIdx.x / kBlockExperts;
  const float bias = expert < router.count ? router.bias[expert] : 0;
  const float logit = Logits::find(router, first_token, first_expert) + bias;
  if (router.logits != nullptr) {
    if (token < tokens)
      router.logits[(first_token + token) * router.tiles * kBlockExperts + expert] = logit;
    return;
  }
  if (token < tokens) logits[token][threadIdx.x % kBlockExperts] = logit;
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  if (router.tiles > 1) sync_cluster();
#endif
  __syncthreads();
  const int first = threadIdx.x / kWarpSize * router.tiles + tile;
  for (int m = first; m < tokens; m += kWarps * router.tiles) {
    choose(router, first_token + m, [&](int from) {
      const float* place = &logits[m][from % kBlockExperts];
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
      if (router.tiles > 1) return load_from_block(place, from / kBlockExperts);
#endif
      return *reinterpret_cast<const float4*>(place);
    });
  }
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  if (router.tiles > 1) meet_cluster();  // A block's memory must outlast the others' reads.
#endif
}

__global__ void __launch_bounds__(kThreads) choose_kernel(const Router router) {
  const int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  await_earlier_kernels();
  if (token >= router.tokens) return;
  const float* logits = router.logits + token * router.tiles * kBlockExperts;
  choose(router, token, [&](int from) { return *reinterpret_cast<const float4*>(logits + from); });
}

template <class Logits>
Status launch_route(const Queue& queue, Router router) {
  const int64_t blocks = ceil_div(router.tokens, Logits::kTokens) * router.tiles;
  OPKILN_REQUIRE(blocks <= INT32_MAX, "x and weight are too large for one launch");
  Launch shape{static_cast<unsigned>(blocks), kThreads};
  if (router.tiles == 1 || (router.tiles <= kMostClusterBlocks &&
                            queue.features.resident_clusters[0][router.tiles - 1] > 0)) {
    shape.cluster = router.tiles;
    return queue.launch(shape, route_kernel<Logits>, router);
  }
  OPKILN_TRY(queue.context.scratch(router.logits, router.tokens * router.tiles * kBlockExperts));
  OPKILN_TRY(queue.launch(shape, route_kernel<Logits>, router));
  return queue.launch({static_cast<unsigned>(ceil_div(router.tokens, kWarps)), kThreads},
                      choose_kernel, router);
}

Status route_cuda(const RouteArgs& args, Context& context) {
  const int64_t count = args.weight.size(0);
  OPKILN_REQUIRE(count <= quant::kMaxFeatures,
                 "weight must have at most 2^30 rows on a GPU, got %" PRId64, count);
  const Router router{args.x.data,
                      args.weight.data,
                      args.x.dtype,
                      args.weight.dtype,
                      Addend(args.bias),
                      args.x.size(0),
                      args.x.size(1),
                      static_cast<int>(count),
                      static_cast<int>(ceil_div(count, kBlockExperts)),
                      static_cast<int>(args.top_k),
                      args.scoring,
                      args.expert_scales ? args.expert_scales->as<float>() : nullptr,
                      args.experts.as<int64_t>(),
                      args.shares.as<float>()};
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  if (router.x_dtype != router.weight_dtype || router.x_dtype == DType::kFloat32 ||
      router.depth % kWide != 0 || !are_aligned(router.x, router.weight)) {
    return launch_route<FloatLogits>(queue, router);
  }
  return visit_half(router.x_dtype, [&](auto zero) {
    using T = decltype(zero);
    const bool fills = router.tokens * router.tiles > 8 * queue.features.gpu.multiprocessors;
    return fills ? launch_route<HalfLogits<T, 32>>(queue, router)
                 : launch_route<HalfLogits<T, 8>>(queue, router);
  });
}

}  // namespace

OPKILN_KERNELS(_route, RouteArgs) { op.kernel(Device::kCuda, route_cuda); }

}  // namespace opkiln::ops::gpu
