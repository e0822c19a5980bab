// The product for a few tokens, where the time goes to reading the weights once.
//
// A block takes a few row tiles, and its warps take turns at chunks of four column tiles. Lane
// 4g + t loads all of rows 2g and 2g + 1 in tile t, straight into registers. So it needs one group
// and 32 consecutive activations, whatever the width and the group size. A tensor core doesn't mind
// which columns meet in a product, as long as both operands agree.
//
// A Source describes the weight:
//   form, row_tiles, column_tiles
//   Codes load(row_tile, column_tile, g)
//   pair<T>(codes, row, s, j), place(s, j)    pair j of columns 8s to 8s + 7, as in codes.cuh
//   kPairsAreApart    whether pair j is columns j and j + 4 of those, or 2j and 2j + 1
//   kIsSymmetric
//   kHasLevels        whether weight.levels is a table; pair() is then the whole word of codes
//   kIsLight          whether two row tiles fit in 64 registers
//   plain_groups and exact_groups(row_tile, step, g)
//   prefetch_start(row_tile, column_tiles, lane)
#pragma once

#include <algorithm>
#include <cstdint>

#include "quant/cuda/codes.cuh"
#include "quant/cuda/levels.cuh"

namespace opkiln::quant::gpu {

inline constexpr int kChunkTiles = 4;
inline constexpr int kMostDecodeWarps = 16;

// The activations of the tiles that a last chunk lacks.
static __device__ uint4 no_activations[kTileColumns * sizeof(float) / sizeof(uint4)];

// Where a lane is in the weight.
template <int RowTiles>
struct DecodePlace {
  int row_tiles[RowTiles];
  int column_tile;
  bool is_inside;
  int g;
  int t;

  __device__ bool has_token(const Input& x, int token) const { return token < x.tokens; }

  template <class T>
  __device__ const uint4* activations(const Input& x, int token) const {
    const T* row = static_cast<const T*>(x.data) + int64_t{min(token, x.tokens - 1)} * x.depth;
    return is_inside ? reinterpret_cast<const uint4*>(row + column_tile * kTileColumns)
                     : no_activations;
  }
};

// Whatever the registers hold.
__device__ inline uint4 any_words() {
  uint4 words;
  asm("" : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w));
  return words;
}

// The activations that meet pair j of step s.
template <class Source>
__device__ uint32_t input_pair(const uint4 (&tile)[4], int s, int j) {
  if constexpr (Source::kHasLevels) {  // A byte's two codes are eight columns apart.
    return __byte_perm(word_of(tile[s & 2], j), word_of(tile[s | 1], j),
                       s % 2 == 0 ? 0x5410 : 0x7632);
  }
  if constexpr (!Source::kPairsAreApart) return word_of(tile[s], j);
  return __byte_perm(word_of(tile[s], j / 2), word_of(tile[s], j / 2 + 2),
                     j % 2 == 0 ? 0x5410 : 0x7632);
}

// On tensor cores. At 4 bits a pair of weights costs two or three instructions, of the ten or so
// that an H100 can issue while it reads them.
template <class T, int Tokens, int RowTiles>
struct HalfSums {
  static constexpr int kTokens = Tokens;
  static constexpr int kRowTiles = RowTiles;

  float sums[RowTiles][Tokens / 8][4] = {};
  PairTable* table;
  LevelUnpacker<T, Lookup::kBytes> levels;
  bool is_confirmed = false;

  template <class Source>
  static constexpr int kTableBytes = Source::kHasLevels ? sizeof(PairTable) : 0;

  // For the whole block, with kTableBytes of shared memory. It may come before the kernel ahead
  // ends.
  template <class Source>
  __device__ void start(const Source& source, void* shared) {
    table = static_cast<PairTable*>(shared);
    if constexpr (Source::kHasLevels) table->fill_early<T>(source.weight.levels);
  }

  // The table is confirmed at its first use, when the first codes are already on their way.
  template <class Source>
  __device__ auto unpacker(const Source& source) {
    if constexpr (Source::kHasLevels) {
      if (!is_confirmed) {
        const RoundedLevel<T> level(own_level(source.weight.levels));
        table->confirm(level.bits);
        levels = {level, table};
        is_confirmed = true;
      }
      return levels;
    } else {
      return Unpacker<T, Source::kIsSymmetric>{};
    }
  }

  template <class Source, class Place>
  __device__ void add(const Source& source, const typename Source::Codes (&codes)[RowTiles],
                      const Place& at, const Input& x, int first_token) {
    uint4 inputs[Tokens / 8][4];
#pragma unroll
    for (int m = 0; m < Tokens / 8; ++m) {
      const uint4* row = at.template activations<T>(x, first_token + 8 * m + at.g);
      // L1 has little time to spare for lanes without a token, whose sums nobody reads.
      const bool is_read = at.has_token(x, first_token + 8 * m + at.g);
#pragma unroll
      for (int s = 0; s < 4; ++s) inputs[m][s] = is_read ? row[s] : any_words();
    }

    const bool is_plain = Source::kIsSymmetric || source.form.is_plain;
    PlainGroups stored[RowTiles];
    if (is_plain) {
#pragma unroll
      for (int r = 0; r < RowTiles; ++r) {
        stored[r] = source.plain_groups(at.row_tiles[r], 2 * at.column_tile, at.g);
      }
    }
    const auto unpack = unpacker(source);
    typename decltype(unpack)::Constants groups[RowTiles];
    const auto read_any_form = [&](int step) {
      const auto read = [&](const Source& from) {
#pragma unroll
        for (int r = 0; r < RowTiles; ++r) {
          groups[r] = unpack.prepare(from.exact_groups(at.row_tiles[r], step, at.g));
        }
      };
      if constexpr (Source::kHasLevels) {
        visit_level_form(source.form, [&](const GroupForm& form) { read(source.with_form(form)); });
      } else {
        read(source);
      }
    };
    if (is_plain) {
      GroupForm form = source.form;
      if (Source::kIsSymmetric) form.scale_dtype = DType::kFloat16;
#pragma unroll
      for (int r = 0; r < RowTiles; ++r) groups[r] = unpack.prepare(form, stored[r]);
    } else {
      read_any_form(2 * at.column_tile);
    }

#pragma unroll
    for (int s = 0; s < 4; ++s) {
      if (s == 2 && !Source::kIsSymmetric && source.form.splits_tiles) {
        read_any_form(2 * at.column_tile + 1);
      }
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
#pragma unroll
        for (int r = 0; r < RowTiles; ++r) {
          Fragment weights;
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const uint32_t pair = Source::template pair<T>(codes[r], i % 2, s, j + i / 2);
            weights.words[i] = unpack.weights(pair, groups[r].template of_row<T>(i % 2),
                                              Source::place(s, j + i / 2));
          }
#pragma unroll
          for (int m = 0; m < Tokens / 8; ++m) {
            mma<T>(sums[r][m], weights, input_pair<Source>(inputs[m], s, j),
                   input_pair<Source>(inputs[m], s, j + 1));
          }
        }
      }
    }
  }

  // Calls store(token, row_tile, sums of rows 2g and 2g + 1).
  template <class Source, class Store>
  __device__ void unload(int t, const Store& store) const {
    constexpr float kFactor =
        Source::kHasLevels ? 1 : Unpacker<T, Source::kIsSymmetric>::kSumFactor;
#pragma unroll
    for (int r = 0; r < RowTiles; ++r) {
#pragma unroll
      for (int i = 0; i < Tokens / 4; ++i) {
        const float* four = sums[r][i / 2];
        store(i / 2 * 8 + 2 * t + i % 2, r,
              float2{four[i % 2] * kFactor, four[i % 2 + 2] * kFactor});
      }
    }
  }
};

// In float32, with the CPU's weights.
template <int Tokens>
struct FloatSums {
  static constexpr int kTokens = Tokens;
  static constexpr int kRowTiles = 1;

  float2 sums[Tokens] = {};

  template <class Source>
  static constexpr int kTableBytes = 0;

  template <class Source>
  __device__ void start(const Source& /*source*/, void* /*shared*/) {}

  template <class Source>
  __device__ void add(const Source& source, const typename Source::Codes (&codes)[1],
                      const DecodePlace<1>& at, const Input& x, int first_token) {
    using Unpack = Unpacker<__half, false>;
    ExactGroups groups;
    Groups zeros;
    float2 parts[Tokens] = {};  // Short sums, so that rounding errors grow slowly with the depth.
#pragma unroll
    for (int s = 0; s < 4; ++s) {
      if (s == 0 || (s == 2 && source.form.splits_tiles)) {
        groups = source.exact_groups(at.row_tiles[0], 2 * at.column_tile + s / 2, at.g);
        zeros = Unpack::prepare(groups);
      }
      float2 weights[8];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto centered = [&](int row) {
          const uint32_t pair = Source::template pair<__half>(codes[0], row, s, j);
          if constexpr (Source::kHasLevels) {
            const float level = own_level(source.weight.levels);
            return float2{shuffle_level(level, pair, s), shuffle_level(level, pair, s + 4)};
          } else {
            return widen_pair<__half>(
                Unpack::centered(pair, zeros.of_row<__half>(row), Source::place(s, j)));
          }
        };
        const auto scaled = [&](float upper, float lower) {
          return float2{fmaf(groups.scale.x, upper, groups.offset.x),
                        fmaf(groups.scale.y, lower, groups.offset.y)};
        };
        const float2 upper = centered(0);
        const float2 lower = centered(1);
        weights[Source::kPairsAreApart ? j : 2 * j] = scaled(upper.x, lower.x);
        weights[Source::kPairsAreApart ? j + 4 : 2 * j + 1] = scaled(upper.y, lower.y);
      }
#pragma unroll
      for (int m = 0; m < Tokens; ++m) {
        const uint4* row = at.template activations<float>(x, first_token + m);
        const uint4 eight[2] = {row[2 * s], row[2 * s + 1]};
#pragma unroll
        for (int k = 0; k < 8; ++k) {
          const float input = __uint_as_float(word_of(eight[k / 4], k % 4));
          parts[m] = {fmaf(weights[k].x, input, parts[m].x), fmaf(weights[k].y, input, parts[m].y)};
        }
      }
    }
#pragma unroll
    for (int m = 0; m < Tokens; ++m) sums[m] = {sums[m].x + parts[m].x, sums[m].y + parts[m].y};
  }

  template <class Source, class Store>
  __device__ void unload(int t, const Store& store) const {
    const auto across_tiles = [](float sum) {
      sum += __shfl_xor_sync(kAllLanes, sum, 1);
      return sum + __shfl_xor_sync(kAllLanes, sum, 2);
    };
#pragma unroll
    for (int m = 0; m < Tokens; ++m) {
      const float2 total = {across_tiles(sums[m].x), across_tiles(sums[m].y)};
      if (t == 0) store(m, 0, total);
    }
  }
};

// The kernel behind is let in at column tile `admit`, or at the end.
template <class Source, class Sums, int BlocksPerSm>
__global__ void __launch_bounds__(kMostDecodeWarps* kWarpSize, BlocksPerSm)
    decode_kernel(const Source source, const Input x, const Output y, int admit) {
  constexpr int kRowTiles = Sums::kRowTiles;
  constexpr int kRows = kRowTiles * kTileRows;
  extern __shared__ uint4 table[];
  // [warps][tokens][kRows / 2]
  auto* warp_sums =
      reinterpret_cast<float2*>(table + Sums::template kTableBytes<Source> / sizeof(uint4));
  const int lane = threadIdx.x % kWarpSize;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  const int warps = blockDim.x / kWarpSize;
  const int first_token = blockIdx.y * Sums::kTokens;
  const int tokens = min(Sums::kTokens, x.tokens - first_token);

  DecodePlace<kRowTiles> at;
  at.g = lane / 4;
  at.t = lane % 4;
#pragma unroll
  for (int r = 0; r < kRowTiles; ++r) {
    at.row_tiles[r] = min(blockIdx.x * kRowTiles + r, source.row_tiles - 1);
  }
  // L2 prefetches the first round while the kernel ahead finishes. Prefetching more is slower.
  const int round = warps * kChunkTiles;
  if (warp == 0) {
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      source.prefetch_start(at.row_tiles[r], min(round, source.column_tiles), lane);
    }
  }
  Sums sums;
  sums.start(source, table);
  await_earlier_kernels(false);

#pragma unroll 1
  for (int first = warp * kChunkTiles; first < source.column_tiles; first += round) {
    at.is_inside = first + at.t < source.column_tiles;
    at.column_tile = min(first + at.t, source.column_tiles - 1);
    typename Source::Codes codes[kRowTiles];
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r)
      codes[r] = source.load(at.row_tiles[r], at.column_tile, at.g);
    if (first >= admit) admit_next_kernel();
    sums.add(source, codes, at, x, first_token);
  }

  admit_next_kernel();

  // The warps' sums are added in a fixed order.
  sums.template unload<Source>(at.t, [&](int token, int r, float2 pair) {
    if (token < tokens)
      warp_sums[(warp * tokens + token) * (kRows / 2) + r * kRowPairs + at.g] = pair;
  });
  __syncthreads();
  for (int index = threadIdx.x; index < tokens * kRows; index += blockDim.x) {
    float sum = 0;
#pragma unroll 4
    for (int other = 0; other < warps; ++other) {
      sum += reinterpret_cast<const float*>(warp_sums)[other * tokens * kRows + index];
    }
    y.finish(first_token + index / kRows, blockIdx.x * kRows + index % kRows, sum);
  }
}

template <class Sums, int BlocksPerSm, class Source>
Status launch_decode(const Queue& queue, const Source& source, const Input& x, const Output& y,
                     int warps, int admit) {
  const auto blocks = static_cast<unsigned>(ceil_div(source.row_tiles, Sums::kRowTiles));
  const auto passes = static_cast<unsigned>(ceil_div(x.tokens, Sums::kTokens));
  const int shared_bytes =
      Sums::template kTableBytes<Source> +
      warps * std::min(x.tokens, Sums::kTokens) * Sums::kRowTiles * kTileRows * sizeof(float);
  return queue.launch({{blocks, passes}, static_cast<unsigned>(warps * kWarpSize), shared_bytes},
                      decode_kernel<Source, Sums, BlocksPerSm>, source, x, y, admit);
}

// Blocks get as many warps as lets them all run at once.
template <class Sums, int BlocksPerSm = 1, class Source>
Status launch_decode(const Queue& queue, const Source& source, const Input& x, const Output& y) {
  constexpr int kFewestWarps = Source::kHasLevels ? 8 : 4;  // Each block fills a table.
  const int64_t blocks =
      ceil_div(source.row_tiles, Sums::kRowTiles) * ceil_div(x.tokens, Sums::kTokens);
  const int room = kMostDecodeWarps * BlocksPerSm * queue.features.gpu.multiprocessors;
  int warps = kMostDecodeWarps;
  while (warps > kFewestWarps && blocks * warps > room) warps /= 2;
  // In a crowd, the next kernel's blocks would take the places that free up first, unevenly.
  const int admit = source.column_tiles - (warps == kMostDecodeWarps ? warps * kChunkTiles : 0);
  warps = static_cast<int>(std::min<int64_t>(warps, ceil_div(source.column_tiles, kChunkTiles)));
  return launch_decode<Sums, BlocksPerSm>(queue, source, x, y, warps, admit);
}

// x must be of a dtype that the weight's form fits.
template <class Source>
Status decode_halves(const Queue& queue, const Source& source, const Input& x, const Output& y) {
  return visit_half(x.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (x.tokens > 8) return launch_decode<HalfSums<T, 16, 2>>(queue, source, x, y);
    // Two row tiles share the loads of the activations, but a small weight needs more blocks.
    const int most_row_tiles = (x.tokens <= 2 ? 2 : 1) * queue.features.gpu.multiprocessors;
    if (source.row_tiles <= most_row_tiles || (x.tokens <= 2 && !Source::kIsLight)) {
      return launch_decode<HalfSums<T, 8, 1>, 2>(queue, source, x, y);
    }
    return launch_decode < HalfSums<T, 8, 2>, Source::kIsLight ? 2 : 1 > (queue, source, x, y);
  });
}

template <class Source>
Status decode(const Queue& queue, const Source& source, const Input& x, const Output& y) {
  if constexpr (!Source::kIsSymmetric) {
    if (x.dtype == DType::kFloat32) {
      return x.tokens == 1 ? launch_decode<FloatSums<1>>(queue, source, x, y)
                           : launch_decode<FloatSums<4>>(queue, source, x, y);
    }
  }
  return decode_halves(queue, source, x, y);
}

}  // namespace opkiln::quant::gpu
