// A decode step's products, where the time goes to latency and to reading the chosen weights.
//
// A block writes 16 columns of one row of y. Those come from one or more parts, each a row tile of
// one expert: a gate's and its up's, or one for each of the token's experts. Each part has a few
// warps, which take turns at its chunks as in decode.cuh.
//
// No weight can be asked for until the routing is known, so little else comes between the two.
// Prefetching, or asking for several chunks at once, gains next to nothing.
#include <algorithm>

#include "ops/experts/experts.cuh"
#include "quant/cuda/decode.cuh"
#include "quant/cuda/packed_source.cuh"

namespace opkiln::ops::gpu {
namespace {

using namespace quant::gpu;
using quant::kTileRows;

constexpr int kMostWarps = 32;

// Where a block's parts are.
struct Parts {
  int count = 1;
  int pairs_apart = 0;
  int tiles_apart = 0;
  int block_tiles = 1;  // From one block to the next.

  explicit Parts(const Epilogue& epilogue) {
    if (epilogue.kind == Epilogue::kMix) {
      count = static_cast<int>(epilogue.top_k);
      pairs_apart = 1;
    } else if (epilogue.kind == Epilogue::kGate) {
      count = 2;
      tiles_apart = static_cast<int>(epilogue.columns / kTileRows);
    } else if (epilogue.kind == Epilogue::kClampedGate) {
      count = block_tiles = 2;
      tiles_apart = 1;
    }
  }
};

// For a whole warp, whose first 16 lanes get the results. Each half of it adds up half of the
// `count` terms, in a fixed order: a gate's, and its up's.
__device__ float combine(const Epilogue& end, const float (*terms)[kTileRows], int count) {
  const int lane = threadIdx.x;
  const int first = lane < kTileRows ? 0 : count / 2;
  const int last = lane < kTileRows ? count / 2 : count;
  float sum = 0;
#pragma unroll 1
  for (int row = first; row < last; row += 8) {
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += row + i < last ? terms[row + i][lane % kTileRows] : 0;
  }
  const bool alternates = end.kind == Epilogue::kClampedGate;
  const float a = __shfl_sync(kAllLanes, sum, alternates ? 2 * lane : lane);
  const float b = __shfl_sync(kAllLanes, sum, alternates ? 2 * lane + 1 : lane + kTileRows);
  return alternates || end.kind == Epilogue::kGate ? end.gated(a, b) : a + b;
}

// The grid is [tokens][pairs of a token, or 1][columns / 16], and a block [parts][warps][lanes].
template <class Source, class T>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, 1)
    stream_kernel(const Source source, const Pairs pairs, const PairInputs inputs,
                  const Epilogue end, const Parts parts) {
  // For each part, each warp's sums and then what is added to them.
  __shared__ __align__(sizeof(float2)) float terms[2 * kMostWarps][kTileRows];
  const int lane = threadIdx.x;
  const int part = threadIdx.z;
  const int token = blockIdx.z;
  const int pair = token * pairs.top_k + blockIdx.y + part * parts.pairs_apart;
  const int tile = blockIdx.x * parts.block_tiles + part * parts.tiles_apart;
  const int row = inputs.pairs_per_row == 1 ? pair : token;
  const Input x{static_cast<const T*>(inputs.x.data) + int64_t{row} * inputs.x.depth, {}, 1, 0};
  const auto output = [&] {
    return (token * gridDim.y + blockIdx.y) * end.columns + blockIdx.x * kTileRows + lane;
  };
  float(*own_terms)[kTileRows] = terms + part * (blockDim.y + 1);
  __shared__ PairTable table;  // Only levels keep it.
  std::conditional_t<std::is_same_v<T, float>, FloatSums<1>, HalfSums<T, 8, 1>> sums;
  sums.start(source, &table);
  await_earlier_kernels(false);

  const int expert = pairs.expert_of(pair);
  const float share = end.shares != nullptr ? end.shares[pair] : 1;
  const float scale = inputs.scales != nullptr ? inputs.scales[row] : 1;
  DecodePlace<1> at;
  at.g = lane / 4;
  at.t = lane % 4;
  at.row_tiles[0] = max(expert, 0) * (pairs.rows / kTileRows) + tile;
  if (threadIdx.y == 0 && lane < kTileRows) {
    float added = 0;
    if (pairs.bias.data != nullptr && expert >= 0) {
      added = share * pairs.bias[at.row_tiles[0] * kTileRows + lane];
    }
    if (end.shared != nullptr && part == 0) {
      added += load_float(end.shared, end.dtype, output()) * end.share_of_shared(token);
    }
    own_terms[blockDim.y][lane] = added;
  }

#pragma unroll 1
  for (int first = threadIdx.y * kChunkTiles; first < source.column_tiles;
       first += blockDim.y * kChunkTiles) {
    at.is_inside = first + at.t < source.column_tiles;
    at.column_tile = min(first + at.t, source.column_tiles - 1);
    const typename Source::Codes codes[1] = {source.load(at.row_tiles[0], at.column_tile, at.g)};
    sums.add(source, codes, at, x, 0);
  }
  admit_next_kernel();

  sums.template unload<Source>(at.t, [&](int column, int /*row_tile*/, float2 two) {
    if (column != 0) return;
    reinterpret_cast<float2*>(own_terms[threadIdx.y])[at.g] =
        expert >= 0 ? float2{two.x * scale * share, two.y * scale * share} : float2{};
  });
  __syncthreads();
  if (threadIdx.y != 0 || part != 0) return;
  const float result = combine(end, terms, blockDim.z * (blockDim.y + 1));
  if (lane < kTileRows) store_float(end.y, end.dtype, output(), result);
}

}  // namespace

bool can_stream(const Pairs& pairs, const Epilogue& epilogue) {
  // With more, so many pairs have the same expert that sorting them pays.
  const int most_pairs = std::clamp(pairs.expert_count / 2, 8, 64);
  return pairs.count <= most_pairs && epilogue.columns % kTileRows == 0 &&
         Parts(epilogue).count <= kMostWarps;
}

Status stream_pairs(const Queue& queue, const quant::PackedWeight& weight, const Pairs& pairs,
                    const PairInputs& inputs, const Epilogue& epilogue) {
  constexpr int kFewestWarps = 4;
  const Parts parts(epilogue);
  const int tokens = pairs.count / pairs.top_k;
  const dim3 blocks(epilogue.columns / kTileRows, epilogue.rows / tokens, tokens);
  // Blocks get as many warps as lets them all run at once, less any that would save no turn.
  const int64_t room =
      kMostWarps / ceil_div(blocks.x * epilogue.rows, queue.features.gpu.multiprocessors);
  const int64_t most = std::clamp<int64_t>(room, kFewestWarps, kMostWarps) / parts.count;
  const int64_t chunks = ceil_div(weight.column_tiles, kChunkTiles);
  const int64_t turns = ceil_div(chunks, std::max<int64_t>(most, 1));
  const dim3 threads(kWarpSize, ceil_div(chunks, turns), parts.count);
  return visit_source(weight, inputs.x.dtype, [&](const auto& source) {
    using Source = std::decay_t<decltype(source)>;
    auto* kernel = visit_half(inputs.x.dtype,
                              [](auto zero) { return &stream_kernel<Source, decltype(zero)>; });
    if constexpr (!Source::kIsSymmetric) {
      if (inputs.x.dtype == DType::kFloat32) kernel = stream_kernel<Source, float>;
    }
    return queue.launch({blocks, threads}, kernel, source, pairs, inputs, epilogue, parts);
  });
}

}  // namespace opkiln::ops::gpu
