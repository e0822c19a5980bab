// A few tokens. What bounds this is reading 16 bytes of codebook for each code, so nothing else may
// go through shared memory: a warp holds 256 columns of the activations in registers, and walks
// down the rows, eight at a time.
//
// Lane (g, t) reads whole vectors of row g, and each is an A fragment as it stands: its even words
// count as row g and its odd words as row g + 8. So a token takes two columns of B, one with its
// even words and one with its odd ones, and its sum is c0 + c3 of lane (g, token).
#include <algorithm>

#include "ops/aqlm/cuda/schemes.cuh"

namespace opkiln::ops::aqlm {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTileRows = 8;
constexpr int kChunkUnits = 4;
constexpr int kPassTokens = 8;

// One codebook too large for shared memory, cut along blockIdx.y. A block reads zeros for the codes
// of other slices. That multiplies its work by the slices, and still beats a trip to L2 for each.
class SlicedTable {
 public:
  static constexpr int kMostSlices = 5;

  __host__ __device__ static int slice_entries(int entries, int slices) {
    return (entries + slices - 1) / slices;
  }
  static int shared_bytes(int entries, int slices) { return slice_entries(entries, slices) * 16; }

  __device__ SlicedTable(const AqlmWeight& weight, uint4* shared, int /*reader*/)
      : vectors_(shared),
        count_(slice_entries(weight.entries, gridDim.y)),
        first_(blockIdx.y * count_),
        mask_(weight.entries - 1) {}

  __device__ void fill(const AqlmWeight& weight, uint4* shared, int threads) const {
    const auto* source = static_cast<const uint4*>(weight.codebooks);
    for (uint32_t index = threadIdx.x; index < count_; index += threads) {
      copy_async(shared + index, source + ((first_ + index) & mask_), true);
    }
    await_copies();
  }

  // A lane that reads nothing can't collide with another's bank.
  template <class Piece>
  __device__ Piece read(int /*book*/, uint32_t code, int /*part*/, int /*piece*/) const {
    const uint32_t index = (code & mask_) - first_;
    Piece words = {};
    asm volatile(
        "{ .reg .pred mine; setp.lt.u32 mine, %4, %5;\n"
        "@mine ld.shared.v4.b32 {%0, %1, %2, %3}, [%6]; }"
        : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
        : "r"(index), "r"(count_), "r"(shared_address(vectors_) + 16 * index));
    return words;
  }

 private:
  const uint4* vectors_;
  uint32_t count_;
  uint32_t first_;
  uint32_t mask_;
};

// Some tiles of rows and some tokens, whose sums fit in shared memory: [warp][tile][token][row].
struct Round {
  int first_tile;
  int tiles;
  int first_token;
  int tokens;

  __device__ int sums_per_warp() const { return tiles * tokens * kTileRows; }
};

// Adds the products of one chunk of columns and the round's tiles `begin` to `end`.
template <class T, class S, class Table>
__device__ void multiply_chunk(const Product& product, const Table& table, const Round& round,
                               int chunk, int begin, int end, float* sums) {
  using Unit = typename S::Unit;
  const AqlmWeight& weight = product.weight;
  const int g = threadIdx.x % kWarpSize / 4;
  const int t = threadIdx.x % 4;
  const int units = weight.columns / kUnitColumns;
  // Past an edge, real codes meet zeros: any other entry might be a NaN that the row doesn't use.
  const bool is_inside = chunk * kChunkUnits + t < units;
  const int unit = min(chunk * kChunkUnits + t, units - 1);
  const auto load_codes = [&](int tile) {
    const int row = min((round.first_tile + min(tile, end - 1)) * kTileRows + g, weight.rows - 1);
    return static_cast<const Unit*>(weight.codes)[int64_t{row} * units + unit];
  };
  Unit even = load_codes(begin);
  Unit odd = load_codes(begin + 1);

  uint2 inputs[kPassTokens / 4][kUnitVectors];
#pragma unroll
  for (int quad = 0; quad < kPassTokens / 4; ++quad) {
    const int token = 4 * quad + g / 2;
    const uint4* source = static_cast<const uint4*>(product.x) +
                          (int64_t{round.first_token + token} * units + unit) * kUnitVectors;
#pragma unroll
    for (int v = 0; v < kUnitVectors; ++v) {
      const uint4 words = is_inside && token < round.tokens ? source[v] : uint4{};
      inputs[quad][v] = g % 2 == 0 ? uint2{words.x, words.z} : uint2{words.y, words.w};
    }
  }

  // The codes are double-buffered: moving one into the other would wait for its load.
  const auto multiply_tile = [&](int tile, Unit& codes) {
    Fragment weights[kUnitVectors];
#pragma unroll
    for (int v = 0; v < kUnitVectors; ++v) {
      const auto words = expand<T, S, 4>(table, codes, v);
      weights[v] = {{words[0], words[1], words[2], words[3]}};
    }
    codes = load_codes(tile + 2);
#pragma unroll
    for (int quad = 0; quad < kPassTokens / 4; ++quad) {
      if (quad > 0 && 4 * quad >= round.tokens) break;
      float c[4] = {};
#pragma unroll
      for (int v = 0; v < kUnitVectors; ++v)
        mma<T>(c, weights[v], inputs[quad][v].x, inputs[quad][v].y);
      const int token = 4 * quad + t;
      if (token < round.tokens) sums[(tile * round.tokens + token) * kTileRows + g] += c[0] + c[3];
    }
  };
#pragma unroll 1
  for (int tile = begin; tile < end; tile += 2) {
    multiply_tile(tile, even);
    if (tile + 1 < end) multiply_tile(tile + 1, odd);
  }
}

template <class T, class S, class Table>
__global__ void __launch_bounds__(kThreads, 1)
    decode_kernel(const Product product, int table_bytes, int round_tiles) {
  extern __shared__ uint4 shared[];
  const AqlmWeight& weight = product.weight;
  const int lane = threadIdx.x % kWarpSize;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  const int tiles = (weight.rows + kTileRows - 1) / kTileRows;
  const int chunks = (weight.columns / kUnitColumns + kChunkUnits - 1) / kChunkUnits;
  const auto share_start = [&](unsigned block) {
    return static_cast<int>(block * (tiles / gridDim.x) + min(block, tiles % gridDim.x));
  };
  const int end_tile = share_start(blockIdx.x + 1);
  Round round;
  round.first_tile = share_start(blockIdx.x);
  round.first_token = blockIdx.z * kPassTokens;
  round.tokens = min(product.tokens - round.first_token, kPassTokens);
  await_earlier_kernels();

  const Table table(weight, shared, lane);
  table.fill(weight, shared, kThreads);
  auto* sums = reinterpret_cast<float*>(shared + table_bytes / 16);
  for (; round.first_tile < end_tile; round.first_tile += round_tiles) {
    round.tiles = min(end_tile - round.first_tile, round_tiles);
    const int count = round.sums_per_warp();
    __syncthreads();
    float* own = sums + warp * count;
    for (int index = lane; index < count; index += kWarpSize) own[index] = 0;
    __syncwarp();
    // Each warp takes an equal run of (chunk, tile) pairs, which seldom changes chunk.
    const int64_t pairs = int64_t{chunks} * round.tiles;
    const int64_t end = pairs * (warp + 1) / kWarps;
    for (int64_t pair = pairs * warp / kWarps; pair < end;) {
      const auto chunk = static_cast<int>(pair / round.tiles);
      const auto tile = static_cast<int>(pair - int64_t{chunk} * round.tiles);
      const auto run = static_cast<int>(min(end - pair, int64_t{round.tiles - tile}));
      multiply_chunk<T, S>(product, table, round, chunk, tile, tile + run, own);
      pair += run;
    }
    __syncthreads();

    for (int index = threadIdx.x; index < count; index += kThreads) {
      const int token = round.first_token + index / kTileRows % round.tokens;
      const int row =
          (round.first_tile + index / kTileRows / round.tokens) * kTileRows + index % kTileRows;
      if (row >= weight.rows) continue;
      float sum = 0;
#pragma unroll
      for (int other = 0; other < kWarps; ++other) sum += sums[other * count + index];
      if (gridDim.y == 1) {
        product.finish(token, row, sum);
      } else {
        *product.partial(blockIdx.y, token, row) = sum;
      }
    }
  }
}

int sums_bytes_per_tile(int tokens) {
  return kWarps * std::min(tokens, kPassTokens) * kTileRows * static_cast<int>(sizeof(float));
}

template <class T, class S, class Table>
Status run(const Queue& queue, const Product& product, int table_bytes, int slices) {
  const Gpu& gpu = queue.features.gpu;
  const auto tiles = static_cast<int>(ceil_div(product.weight.rows, kTileRows));
  const auto passes = static_cast<int>(ceil_div(product.tokens, kPassTokens));
  const int blocks = std::clamp(gpu.multiprocessors / (slices * passes), 1, tiles);
  // Without a table here, what the sums leave is L1 for the codebook.
  const int room = table_bytes == 0 ? 15 * 1024 : gpu.shared_bytes - table_bytes;
  const int tile_bytes = sums_bytes_per_tile(product.tokens);
  const int64_t share = ceil_div(tiles, blocks);
  const auto round_tiles = static_cast<int>(ceil_div(share, ceil_div(share, room / tile_bytes)));
  const Launch shape{dim3(blocks, slices, passes), kThreads,
                     table_bytes + round_tiles * tile_bytes};
  return in_parts(queue, product, slices, [&](const Product& parts) {
    return queue.launch(shape, decode_kernel<T, S, Table>, parts, table_bytes, round_tiles);
  });
}

// The fewest that fit, or 0 if it is quicker to leave the codebook in L2.
int count_slices(const Product& product, const Gpu& gpu) {
  const AqlmWeight& weight = product.weight;
  if (product.tokens > kPassTokens / 2) return 0;  // Each slice repeats the products too.
  // Each multiprocessor must use its slice enough to pay for loading it.
  const int64_t codes = int64_t{weight.rows} * weight.groups;
  if (codes < int64_t{gpu.multiprocessors} * weight.entries / 4) return 0;
  const int room = gpu.shared_bytes - 4 * sums_bytes_per_tile(product.tokens);
  for (int slices = 1; slices <= SlicedTable::kMostSlices; ++slices) {
    if (SlicedTable::shared_bytes(weight.entries, slices) <= room) return slices;
  }
  return 0;
}

}  // namespace

Status decode(const Queue& queue, const Product& product) {
  return visit_tuned(product, [&](auto scheme, auto zero) {
    using S = decltype(scheme);
    using T = decltype(zero);
    if constexpr (std::is_same_v<S, Scheme<2, 1, 8>>) {
      if (const int slices = count_slices(product, queue.features.gpu)) {
        const int bytes = SlicedTable::shared_bytes(product.weight.entries, slices);
        return run<T, S, SlicedTable>(queue, product, bytes, slices);
      }
    }
    return run<T, S, TableFor<S>>(queue, product, TableFor<S>::kSharedBytes, 1);
  });
}

}  // namespace opkiln::ops::aqlm
