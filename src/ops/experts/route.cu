// One kernel finds the logits in parts of the depth, so that even one token keeps many
// multiprocessors reading. In a second, a warp adds up a token's parts and chooses.
//
// A logit is summed in one order whatever the batch, since its last bit can choose another expert.
#include <cinttypes>

#include "kernels/cuda/vectors.cuh"
#include "ops/experts/experts.cuh"

namespace opkiln::ops::gpu {
namespace {

constexpr int kBlockExperts = 16;
constexpr int kParts = 8;
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kWide = 8;
constexpr int kMostExperts = 2048;

struct Router {
  const void* x;
  const void* weight;
  DType x_dtype;
  DType weight_dtype;
  Addend bias;
  int64_t tokens;
  int64_t depth;
  int count;
  int pitch;
  float* parts;  // [tokens, kParts, pitch]
};

// The grid is [kParts][tiles of experts][tiles of tokens].
template <int Tokens>
struct Tile {
  int64_t first_token = int64_t{blockIdx.x} * Tokens;
  int first_expert = blockIdx.y * kBlockExperts;
  int part = blockIdx.z;

  __device__ void store(const Router& router, int token, int expert, float sum) const {
    if (first_token + token >= router.tokens || first_expert + expert >= router.count) return;
    if (part == 0) sum += router.bias[first_expert + expert];
    router.parts[((first_token + token) * kParts + part) * router.pitch + first_expert + expert] =
        sum;
  }
};

// Both operands are of T, in whole vectors. A lane takes eight neighbouring columns, since a tensor
// core doesn't mind which meet in a product.
template <class T, int Tokens>
__global__ void __launch_bounds__(kThreads) half_logits(const Router router) {
  constexpr int kAtOnce = 2;
  constexpr int kBlockVectors = 4 * kAtOnce * kWarps;
  __shared__ float warp_sums[kWarps][Tokens][kBlockExperts];
  const Tile<Tokens> tile;
  const int g = threadIdx.x % kWarpSize / 4;
  const int t = threadIdx.x % 4;
  const int warp = threadIdx.x / kWarpSize;
  const int64_t vectors = router.depth / kWide;
  const auto row_of = [&](const void* data, int64_t row, int64_t rows) {
    return static_cast<const uint4*>(data) + min(row, rows - 1) * vectors;
  };
  int64_t first = tile.part * kBlockVectors + 4 * kAtOnce * warp;
  const uint4* weight_rows[2];
  const uint4* input_rows[Tokens / 8];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    weight_rows[h] = row_of(router.weight, tile.first_expert + g + 8 * h, router.count);
    if (first + 2 * t < vectors) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(weight_rows[h] + first + 2 * t));
    }
  }
#pragma unroll
  for (int m = 0; m < Tokens / 8; ++m) {
    input_rows[m] = row_of(router.x, tile.first_token + 8 * m + g, router.tokens);
  }
  await_earlier_kernels();

  float sums[Tokens / 8][4] = {};
#pragma unroll 1
  for (; first < vectors; first += kParts * kBlockVectors) {
    uint4 weights[kAtOnce][2] = {};
    uint4 inputs[kAtOnce][Tokens / 8] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int64_t at = first + 4 * i + t;
      if (at >= vectors) continue;
#pragma unroll
      for (int h = 0; h < 2; ++h) weights[i][h] = weight_rows[h][at];
#pragma unroll
      for (int m = 0; m < Tokens / 8; ++m) inputs[i][m] = input_rows[m][at];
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
  const int expert = threadIdx.x % kBlockExperts;
#pragma unroll 1
  for (int token = threadIdx.x / kBlockExperts; token < Tokens; token += kThreads / kBlockExperts) {
    float sum = 0;
#pragma unroll
    for (const auto& other : warp_sums) sum += other[token][expert];
    tile.store(router, token, expert, sum);
  }
}

// For any dtypes, sizes and alignment. Eight lanes have one expert.
__global__ void __launch_bounds__(kThreads) float_logits(const Router router) {
  constexpr int kLanes = kThreads / kBlockExperts;
  const Tile<1> tile;
  const int expert = threadIdx.x / kLanes;
  const int64_t row = min(tile.first_expert + expert, router.count - 1);
  await_earlier_kernels();
  float sum = 0;
#pragma unroll 4
  for (int64_t k = tile.part * kLanes + threadIdx.x % kLanes; k < router.depth;
       k += kParts * kLanes) {
    sum = fmaf(load_float(router.weight, router.weight_dtype, row * router.depth + k),
               load_float(router.x, router.x_dtype, tile.first_token * router.depth + k), sum);
  }
  sum = warp_sum<kLanes>(sum);
  if (threadIdx.x % kLanes == 0) tile.store(router, 0, expert, sum);
}

// Keys are in the logits' order, with NaN the greatest. None is zero.
__device__ uint32_t key_of(float logit) {
  const uint32_t bits = __float_as_uint(logit + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}

__device__ float logit_of(uint32_t key) {
  return __uint_as_float(key >> 31 != 0 ? key & 0x7fffffffU : ~key);
}

struct Choice {
  int top_k;
  Scoring scoring;
  const float* expert_scales;
  int64_t* experts;
  float* shares;
};

// A lane holds `Held` neighbouring experts.
template <int Held>
__global__ void __launch_bounds__(kThreads)
    choose_kernel(const Router router, const Choice choice) {
  const int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  await_earlier_kernels();
  if (token >= router.tokens) return;
  uint32_t keys[Held];
#pragma unroll
  for (int i = 0; i < Held; i += 4) {
    const int first = lane * Held + i;
    const float* parts =
        router.parts + token * kParts * router.pitch + min(first, router.pitch - 4);
    Vector<float, 4> logits = {};
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const auto four = *reinterpret_cast<const Vector<float, 4>*>(parts + part * router.pitch);
#pragma unroll
      for (int k = 0; k < 4; ++k) logits[k] += four[k];
    }
#pragma unroll
    for (int k = 0; k < 4; ++k) keys[i + k] = first + k < router.count ? key_of(logits[k]) : 0;
  }

  int64_t* experts = choice.experts + token * choice.top_k;
  float* shares = choice.shares + token * choice.top_k;
  float own = 0;  // Logit j is lane j's. Past a warp's worth, they wait in `shares`.
#pragma unroll 1
  for (int j = 0; j < choice.top_k; ++j) {
    uint32_t best = 0;
    int place = 0;
#pragma unroll
    for (int i = 0; i < Held; ++i) {
      if (keys[i] > best) place = i;
      best = max(best, keys[i]);
    }
    const uint32_t greatest = __reduce_max_sync(kAllLanes, best);
    const int winner = __ffs(__ballot_sync(kAllLanes, best == greatest)) - 1;
#pragma unroll
    for (int i = 0; i < Held; ++i) keys[i] = lane == winner && i == place ? 0 : keys[i];
    if (lane == winner) experts[j] = lane * Held + place;
    if (j == lane) own = logit_of(greatest);
    if (j > lane && j % kWarpSize == lane) shares[j] = logit_of(greatest);
  }
  __syncwarp();

  const auto chosen = [&](int j) { return j == lane ? own : shares[j]; };
  const float peak = __shfl_sync(kAllLanes, own, 0);
  float total = 0;
#pragma unroll 1
  for (int j = lane; j < choice.top_k; j += kWarpSize) total += expf(chosen(j) - peak);
  if (choice.scoring == Scoring::kSoftmax) {
#pragma unroll
    for (const uint32_t key : keys) total += key != 0 ? expf(logit_of(key) - peak) : 0;
  }
  total = warp_sum(total);
#pragma unroll 1
  for (int j = lane; j < choice.top_k; j += kWarpSize) {
    const float share = choice.scoring == Scoring::kSigmoid ? 1 / (1 + expf(-chosen(j)))
                                                            : expf(chosen(j) - peak) / total;
    shares[j] = choice.expert_scales != nullptr ? share * choice.expert_scales[experts[j]] : share;
  }
}

Status find_logits(const Queue& queue, const Router& router) {
  const auto launch = [&](auto* kernel, int tokens) {
    const dim3 blocks(ceil_div(router.tokens, tokens), router.pitch / kBlockExperts, kParts);
    return queue.launch({blocks, kThreads}, kernel, router);
  };
  if (router.x_dtype != router.weight_dtype || router.x_dtype == DType::kFloat32 ||
      router.depth % kWide != 0 || !are_aligned(router.x, router.weight)) {
    return launch(float_logits, 1);
  }
  return visit_half(router.x_dtype, [&](auto zero) {
    using T = decltype(zero);
    return router.tokens <= 32 ? launch(half_logits<T, 8>, 8) : launch(half_logits<T, 32>, 32);
  });
}

Status route_cuda(const RouteArgs& args, Context& context) {
  const int64_t tokens = args.x.size(0);
  const int64_t count = args.weight.size(0);
  OPKILN_REQUIRE(count <= kMostExperts, "weight must have at most %d rows on CUDA, got %" PRId64,
                 kMostExperts, count);
  OPKILN_REQUIRE(tokens <= INT32_MAX, "x must have under 2^31 rows on CUDA, got %" PRId64, tokens);
  Router router{args.x.data,
                args.weight.data,
                args.x.dtype,
                args.weight.dtype,
                Addend(args.bias),
                tokens,
                args.x.size(1),
                static_cast<int>(count),
                static_cast<int>(round_up(count, kBlockExperts)),
                nullptr};
  OPKILN_TRY(context.scratch(router.parts, tokens * kParts * router.pitch));
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  OPKILN_TRY(find_logits(queue, router));

  auto* kernel = choose_kernel<kMostExperts / kWarpSize>;
  if (count <= 16 * kWarpSize)
    kernel = count <= 4 * kWarpSize ? choose_kernel<4> : choose_kernel<16>;
  const Choice choice{static_cast<int>(args.top_k), args.scoring,
                      args.expert_scales ? args.expert_scales->as<float>() : nullptr,
                      args.experts.as<int64_t>(), args.shares.as<float>()};
  return queue.launch({static_cast<unsigned>(ceil_div(tokens, kWarps)), kThreads}, kernel, router,
                      choice);
}

}  // namespace

OPKILN_KERNELS(_route, RouteArgs) { op.kernel(Device::kCuda, route_cuda); }

}  // namespace opkiln::ops::gpu
