// For one or two tokens, the norm, the product and the gate are one kernel. A multiprocessor has
// one large block, so that the norm is repeated as seldom as it can be. Each of the block's row
// tiles has a team of warps, and a gate's team is followed by its up's.
#include <algorithm>
#include <type_traits>

#include "ops/fused_linear/fused_linear.h"
#include "ops/fused_linear/row_tile.cuh"
#include "quant/cuda/matmul.cuh"
#include "quant/cuda/packed_source.cuh"

namespace opkiln::ops {
namespace {

using namespace fused;

// With more, repeating the norm in each block costs what its own kernel would.
constexpr int kMostTokens = 2;
constexpr int kMostWarps = 32;

using WarpSums = float[kMostTokens * kTileRows];
static_assert(kMostTokens * kTileRows == kWarpSize);

int64_t shared_bytes(const Tokens& tokens) {
  return kMostWarps * sizeof(WarpSums) + tokens.shared_bytes();
}

// The start of each row tile of the next weight, which is what its teams will read first.
struct NextCodes {
  const char* data = nullptr;
  int64_t stride = 0;
  int row_tiles = 0;
  int bytes = 0;

  __device__ void prefetch_share(int warp, int warps) const {
    if (threadIdx.x != 0) return;
#pragma unroll 1
    for (int tile = warp * gridDim.x + blockIdx.x; tile < row_tiles; tile += warps * gridDim.x) {
      prefetch(data + tile * stride, bytes);
    }
  }
};

struct Product {
  Tokens tokens;
  Output y;  // Its bias is for gates and ups.
  SigmoidSlope slope;
  int gated;
  int units;  // Row tiles of y.
  NextCodes next;
};

// A warp adds up its team's sums, in a fixed order. A lane has one row of one token.
template <class T>
__device__ void finish(const Product& product, const WarpSums* sums, int unit) {
  const Output& y = product.y;
  const int token = threadIdx.x / kTileRows;
  const int column = unit * kTileRows + threadIdx.x % kTileRows;
  if (token >= y.tokens || column >= y.columns) return;
  const auto total = [&](int half) {
    const float bias =
        y.bias != nullptr ? load_float(y.bias, y.bias_dtype, column + half * y.columns) : 0;
    float sum = 0;
#pragma unroll 8
    for (int warp = 0; warp < blockDim.y; ++warp)
      sum += sums[half * blockDim.y + warp][threadIdx.x];
    return T(sum + bias);
  };
  T value = total(0);
  if (product.gated) value = T(product.slope.activate(value) * static_cast<float>(total(1)));
  static_cast<T*>(y.data)[int64_t{token} * y.columns + column] = value;
}

// A block is [teams][warps of a team][lanes].
template <class T, class Source>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, 1)
    fused_kernel(const __grid_constant__ Product product, const __grid_constant__ Source source) {
  extern __shared__ uint4 shared[];
  auto* sums = reinterpret_cast<WarpSums*>(shared);
  auto* inputs = reinterpret_cast<uint4*>(sums + kMostWarps);
  const int member = __shfl_sync(kAllLanes, threadIdx.y, 0);
  const int team = __shfl_sync(kAllLanes, threadIdx.z, 0);
  const int warp = team * blockDim.y + member;
  const int warps = blockDim.y * blockDim.z;
  const int half = team & product.gated;
  const int unit = (blockIdx.x * blockDim.z + team) >> product.gated;

  TokenLoader<T> loader(product.tokens, inputs, warp, warps);
  RowTileProduct<T, Source> rows(source, unit < product.units ? unit + half * product.units : -1,
                                 member);
  await_earlier_kernels();
  loader.run();
  // Any earlier, the tokens would queue behind it.
  product.next.prefetch_share(warp, warps);
  rows.run(product.tokens, inputs, [&](int token, int g, float2 pair) {
    if (token < kMostTokens) reinterpret_cast<float2*>(sums[warp])[token * kRowPairs + g] = pair;
  });
  __syncthreads();
  if (member == 0 && half == 0) finish<T>(product, sums + warp, unit);
}

Tokens tokens_of(const FusedLinearArgs& args) {
  return {args.x.as<uint4>(), static_cast<int>(args.x.rows()),
          static_cast<int>(args.in_features / kVector),
          static_cast<int>(ceil_div(args.in_features, kVector * kWarpSize))};
}

Tokens tokens_of(const NormFusedLinearArgs& args) {
  Tokens tokens = tokens_of(static_cast<const FusedLinearArgs&>(args));
  if (args.residual) tokens.residual = args.residual->as<uint4>();
  tokens.gains = args.gains.as<uint4>();
  tokens.gain_dtype = args.gains.dtype;
  tokens.eps = static_cast<float>(args.eps);
  tokens.normed = args.normed.as<uint4>();
  tokens.sum = args.sum.as<uint4>();
  return tokens;
}

// Whether the kernel takes these operands as they lie.
bool can_fuse(const FusedLinearArgs& args, const PackedWeight& weight, const Tokens& tokens,
              const Gpu& gpu) {
  const GroupForm form(weight);
  const bool has_shape = args.y.numel() > 0 && args.x.rows() <= kMostTokens &&
                         args.in_features > 0 && args.in_features % kVector == 0 &&
                         (args.gated == 0 || args.out_features % (2 * kTileRows) == 0);
  const bool has_room =
      shared_bytes(tokens) <= shared_bytes_each(gpu, 2) && args.scales.numel() <= INT32_MAX;
  return has_shape && has_room && form.is_plain && form.fits(args.x.dtype) &&
         weight.permutation == nullptr && args.activations != Activations::kInt8PerToken &&
         are_aligned(tokens.x, tokens.residual, tokens.gains, tokens.normed, tokens.sum,
                     weight.codes, weight.scales, weight.offsets, weight.zeros);
}

// As much as the memory reads until the next product starts: twice this one's own weight.
NextCodes next_codes_of(const FusedLinearArgs& args) {
  const std::optional<TensorView>& codes = args.next_codes;
  if (!codes || codes->numel() == 0 || !are_aligned(codes->data)) return {};
  constexpr int kUnit = 256;
  const int64_t units = 2 * args.codes.numel() * size_of(args.codes.dtype) / kUnit;
  const int64_t row_tiles = codes->size(0);
  if (units < row_tiles) return {};
  const int64_t stride = codes->numel() / row_tiles * size_of(codes->dtype);
  return {codes->as<char>(), stride, static_cast<int>(row_tiles),
          static_cast<int>(std::min(stride, units / row_tiles * kUnit))};
}

template <class Source>
Status launch_fused(const Queue& queue, const FusedLinearArgs& args, const Source& source,
                    const Tokens& tokens) {
  Output y{args.y.data, args.y.dtype, tokens.count, static_cast<int>(args.y.size(-1))};
  if (args.bias) {
    y.bias = args.bias->data;
    y.bias_dtype = args.bias->dtype;
  }
  const int64_t units = ceil_div(y.columns, kTileRows);
  Product product{tokens,
                  y,
                  SigmoidSlope(args.activation),
                  static_cast<int>(args.gated),
                  static_cast<int>(units),
                  {}};

  // The fewest waves of equal blocks, and then the fewest warps that need no more rounds.
  const Gpu& gpu = queue.features.gpu;
  const int64_t waves = ceil_div(units, gpu.multiprocessors * (kMostWarps >> args.gated));
  const int64_t block_units = ceil_div(units, gpu.multiprocessors * waves);
  const int64_t teams = block_units << args.gated;
  const int64_t chunks = ceil_div(source.column_tiles, kChunkTiles);
  const int64_t rounds = ceil_div(chunks, kMostWarps / teams);
  const dim3 threads(kWarpSize, ceil_div(chunks, rounds), teams);
  const Launch shape{static_cast<unsigned>(ceil_div(units, block_units)), threads,
                     static_cast<int>(shared_bytes(tokens))};
  // Such a product has all its weights before it starts, and would leave the memory idle.
  if (waves == 1 && rounds <= kChunksAhead<Source>) product.next = next_codes_of(args);
  return visit_half(args.x.dtype, [&](auto zero) {
    return queue.launch(shape, fused_kernel<decltype(zero), Source>, product, source);
  });
}

Status matmul_cuda(const TensorView& x, const PackedWeight& weight,
                   const std::optional<TensorView>& bias, Activations activations,
                   const TensorView& y, Context& context) {
  return gpu::matmul(context, x, weight, bias, activations, y);
}

template <class Args>
Status fused_linear_cuda(const Args& args, Context& context) {
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  const PackedWeight weight(args);
  const Tokens tokens = tokens_of(args);
  return visit_source(weight, args.x.dtype, [&](const auto& source) {
    if constexpr (kHasRowTileProduct<std::decay_t<decltype(source)>>) {
      if (can_fuse(args, weight, tokens, queue.features.gpu)) {
        return launch_fused(queue, args, source, tokens);
      }
    }
    return SeparateKernels{rms_norm_cuda, matmul_cuda, swiglu_cuda}.run(args, context);
  });
}

}  // namespace

OPKILN_KERNELS(_fused_linear, FusedLinearArgs) {
  op.kernel(Device::kCuda, fused_linear_cuda<FusedLinearArgs>);
}

OPKILN_KERNELS(_norm_fused_linear, NormFusedLinearArgs) {
  op.kernel(Device::kCuda, fused_linear_cuda<NormFusedLinearArgs>);
}

}  // namespace opkiln::ops
