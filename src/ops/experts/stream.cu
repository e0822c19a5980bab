// A decode step's products, where the time goes to latency and to reading the chosen weights.
//
// A block writes 16 columns of one row of y. Those come from one or more parts, each a row tile of
// one expert: a gate's and its up's, or one for each of the token's experts. Each part has a few
// warps, which take turns at its chunks as in decode.cuh.
#include <algorithm>

#include "ops/experts/experts.cuh"
#include "quant/cuda/decode.cuh"
#include "quant/cuda/packed_source.cuh"

namespace opkiln::ops::gpu {
namespace {

using namespace quant::gpu;
using quant::kTileRows;

constexpr int kMostWarps = 32;

int parts_of(const Epilogue& epilogue) {
  if (epilogue.kind == Epilogue::kMix) return static_cast<int>(epilogue.top_k);
  return epilogue.kind == Epilogue::kStore ? 1 : 2;
}

// The block is [parts][warps of a part][lanes].
template <class Source, class Sums>
__global__ void __launch_bounds__(kMostWarps* kWarpSize)
    stream_kernel(const Source source, const Pairs pairs, const PairInputs inputs,
                  const Epilogue end, int prefetched) {
  __shared__ float2 warp_sums[kMostWarps][kRowPairs];
  const int lane = threadIdx.x;
  const int part = threadIdx.z;
  const bool mixes = end.kind == Epilogue::kMix;
  const int pair = mixes ? blockIdx.y * blockDim.z + part : blockIdx.y;
  int tile = blockIdx.x;
  if (end.kind == Epilogue::kGate) tile += part * gridDim.x;
  if (end.kind == Epilogue::kClampedGate) tile = 2 * tile + part;
  const auto prefetch_part = [&](int expert) {
    if (threadIdx.y != 0 || expert < 0) return;
    source.prefetch_start(expert * (pairs.rows / kTileRows) + tile, prefetched, lane);
  };
  // The routing is most likely older than the product ahead, so these weights can arrive while that
  // one runs. If it is stale, only a prefetch is wasted.
  if (mixes) prefetch_part(pairs.checked(__ldcv(pairs.experts + pair)));
  __shared__ PairTable table;  // Only levels keep it.
  Sums sums;
  sums.start(source, &table);
  await_earlier_kernels();
  const int expert = pairs.expert_of(pair);
  if (!mixes) prefetch_part(expert);

  const int row = pair / inputs.pairs_per_row;
  const float share = mixes ? end.shares[pair] : 1;
  const float scale = inputs.scales != nullptr ? inputs.scales[row] : 1;
  const int64_t output = blockIdx.y * end.columns + blockIdx.x * kTileRows + lane;
  const bool writes = threadIdx.y == 0 && part == 0 && lane < kTileRows;
  float shared = 0;
  if (writes && end.shared != nullptr) {
    shared = load_float(end.shared, end.dtype, output) * end.share_of_shared(blockIdx.y);
  }

  DecodePlace<1> at;
  at.g = lane / 4;
  at.t = lane % 4;
  at.row_tiles[0] = expert * (pairs.rows / kTileRows) + tile;
  float2 bias = {};
  if (threadIdx.y == 0 && expert >= 0) {
    const int first = at.row_tiles[0] * kTileRows + 2 * at.g;
    bias = {pairs.bias[first], pairs.bias[first + 1]};
  }
  Input x = inputs.x;
  x.data = static_cast<const char*>(x.data) + size_of(x.dtype) * x.depth * row;
  x.tokens = 1;
  const int column_tiles = expert >= 0 ? source.column_tiles : 0;
#pragma unroll 1
  for (int first = threadIdx.y * kChunkTiles; first < column_tiles;
       first += blockDim.y * kChunkTiles) {
    at.is_inside = first + at.t < column_tiles;
    at.column_tile = min(first + at.t, column_tiles - 1);
    const typename Source::Codes codes[1] = {source.load(at.row_tiles[0], at.column_tile, at.g)};
    sums.add(source, codes, at, x, 0);
  }
  sums.template unload<Source>(at.t, [&](int token, int /*row_tile*/, float2 two) {
    if (token != 0) return;
    warp_sums[part * blockDim.y + threadIdx.y][at.g] =
        expert < 0 ? float2{}
                   : float2{fmaf(two.x, scale, bias.x) * share, fmaf(two.y, scale, bias.y) * share};
  });
  __syncthreads();
  if (!writes) return;

  // The warps' sums are added in a fixed order. `index` counts through the rows of all the parts.
  const auto total = [&](int index, int warps) {
    const float* first = &warp_sums[index / kTileRows * blockDim.y][0].x + index % kTileRows;
    float sum = 0;
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp) sum += first[warp * kTileRows];
    return sum;
  };
  float result = 0;
  if (mixes || end.kind == Epilogue::kStore) {
    result = shared + total(lane, blockDim.y * blockDim.z);
  } else {
    const bool alternates = end.kind == Epilogue::kClampedGate;
    result = end.gated(total(alternates ? 2 * lane : lane, blockDim.y),
                       total(alternates ? 2 * lane + 1 : kTileRows + lane, blockDim.y));
  }
  store_float(end.y, end.dtype, output, result);
}

}  // namespace

bool can_stream(const Pairs& pairs, const Epilogue& epilogue) {
  constexpr int kMostPairs = 64;
  return pairs.count <= std::clamp(pairs.expert_count / 2, 8, kMostPairs) &&
         epilogue.columns % kTileRows == 0 && parts_of(epilogue) <= kMostWarps;
}

Status stream_pairs(const Queue& queue, const quant::PackedWeight& weight, const Pairs& pairs,
                    const PairInputs& inputs, const Epilogue& epilogue) {
  const dim3 blocks(epilogue.columns / kTileRows, epilogue.rows);
  const int parts = parts_of(epilogue);
  const int64_t room = kMostWarps * queue.features.gpu.multiprocessors / (blocks.x * blocks.y);
  const int64_t chunks = ceil_div(weight.column_tiles, kChunkTiles);
  const int64_t most = std::clamp<int64_t>(room, 4, kMostWarps) / parts;
  const int64_t warps = ceil_div(chunks, ceil_div(chunks, std::max<int64_t>(most, 1)));
  const Launch shape{blocks, dim3(kWarpSize, warps, parts)};
  const int prefetched = std::min(16, weight.column_tiles);
  const auto launch = [&](const auto& source) {
    using Source = std::decay_t<decltype(source)>;
    auto* kernel = visit_half(inputs.x.dtype, [](auto zero) {
      return &stream_kernel<Source, HalfSums<decltype(zero), 8, 1>>;
    });
    if constexpr (!Source::kIsSymmetric) {
      if (inputs.x.dtype == DType::kFloat32) kernel = stream_kernel<Source, FloatSums<1>>;
    }
    return queue.launch(shape, kernel, source, pairs, inputs, epilogue, prefetched);
  };
  return visit_source(weight, inputs.x.dtype, launch);
}

}  // namespace opkiln::ops::gpu
