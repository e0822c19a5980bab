// A warp's share of one row tile: decode.cuh's product, with its loads a few chunks ahead.
#pragma once

#include <cstdint>

#include "ops/fused_linear/tokens.cuh"

namespace opkiln::ops::fused {

template <class Source>
inline constexpr int kLinesOf = sizeof(typename Source::Codes) / sizeof(uint2);

// A block of 1024 threads has too few registers for wider codes, and is then slower.
template <class Source>
inline constexpr bool kHasRowTileProduct = kLinesOf<Source> <= 6 && !Source::kHasLevels;

// Wider codes fill the registers with one.
template <class Source>
inline constexpr int kChunksAhead = Source::kIsLight ? 2 : 1;

// The weight's form must be plain. The blockDim.y warps of a team take turns at the
// chunks.
template <class T, class Source>
class RowTileProduct {
 public:
  // It starts the first loads. With a row tile of -1 it does nothing.
  __device__ RowTileProduct(const Source& source, int row_tile, int member)
      : source_(source),
        codes_(source.tile(row_tile, 0) + g()),
        first_pair_(static_cast<unsigned>(source.pair_index(row_tile, 0, g()))),
        t_(threadIdx.x % kChunkTiles),
        first_(member * kChunkTiles),
        end_(row_tile < 0 ? 0 : source.column_tiles) {
    // Or the compiler would find each address anew, in 45 instructions.
    asm volatile("" : "+l"(codes_), "+r"(first_pair_), "+r"(t_));
#pragma unroll
    for (int i = 0; i < kAhead; ++i) fetch(fetched_[i], first_ + i * round());
    if (first_ == 0 && end_ > 0) source.prefetch_start(row_tile, 1, threadIdx.x);
  }

  // `shared` is as TokenLoader leaves it. Calls store(token, g, sums of rows 2g and 2g + 1).
  template <class Store>
  __device__ void run(const Tokens& tokens, const uint4* shared, const Store& store) {
    HalfSums<T, 8, 1> sums;
    uint32_t address = shared_address(shared + min(g(), tokens.count - 1) * tokens.stride() +
                                      place_of((first_ + t_) * kTileVectors));
    asm volatile("" : "+r"(address));
#pragma unroll 1
    for (int first = first_; first < end_; first += kAhead * round()) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int chunk = first + i * round();
        if (i > 0 && chunk >= end_) break;
        const Place place{static_cast<const uint4*>(__cvta_shared_to_generic(address))};
        sums.add(FetchedSource(source_, fetched_[i].groups), fetched_[i].codes, place, {}, 0);
        address += blockDim.y * place_of(kChunkTiles * kTileVectors) * sizeof(uint4);
        fetch(fetched_[i], chunk + kAhead * round());
      }
    }
    sums.template unload<Source>(
        t_, [&](int token, int /*row_tile*/, float2 pair) { store(token, g(), pair); });
  }

 private:
  static constexpr int kAhead = kChunksAhead<Source>;
  static constexpr int kLines = kLinesOf<Source>;

  struct Fetched {
    typename Source::Codes codes[1];
    PlainGroups groups;
  };

  // These two hand HalfSums what is already here, whatever it asks for.
  struct FetchedSource : Source {
    PlainGroups groups;

    __device__ FetchedSource(const Source& source, PlainGroups fetched)
        : Source(source), groups(fetched) {
      // As constants, so that no other form's code takes registers.
      this->form.is_plain = true;
      this->form.splits_tiles = false;
    }

    __device__ PlainGroups plain_groups(int /*row_tile*/, int /*step*/, int /*g*/) const {
      return groups;
    }
  };

  struct Place {
    const uint4* inputs;
    int row_tiles[1] = {};
    int column_tile = 0;
    int g = 0;

    __device__ bool has_token(const Input& /*x*/, int /*token*/) const { return true; }

    template <class>
    __device__ const uint4* activations(const Input& /*x*/, int /*token*/) const {
      return inputs;
    }
  };

  __device__ static int g() { return threadIdx.x / kChunkTiles; }
  __device__ static int round() { return blockDim.y * kChunkTiles; }

  // A tile past the last meets zeros, so the last can stand in for it.
  __device__ void fetch(Fetched& fetched, int chunk) const {
    if (chunk >= end_) return;
    const unsigned tile = min(chunk + t_, source_.column_tiles - 1);
    const uint2* words = codes_ + uint64_t{tile} * (kLines * kRowPairs);
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      fetched.codes[0].lines[line] = load_once(words + line * kRowPairs);
    }
    fetched.groups = load_plain_groups<Source::kIsSymmetric>(
        source_.form, source_.arrays(), first_pair_ + source_.form.group_of(2 * tile) * kRowPairs);
  }

  const Source& source_;
  const uint2* codes_;
  unsigned first_pair_;
  int t_;
  int first_;  // Column tiles, as the next is.
  int end_;
  Fetched fetched_[kAhead];
};

}  // namespace opkiln::ops::fused
