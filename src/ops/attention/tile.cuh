// Some positions of one key head in shared memory, as float16 whatever the cache holds.
#pragma once

#include "ops/attention/problem.cuh"

namespace opkiln::ops::attend {

inline constexpr int kTileThreads = 128;

// Where a tile comes from. What lies outside the positions `first` to `last`, counted from its
// start, may never have been written. A mask deals with such a key, but a value must be zero, since
// a NaN would survive a weight of zero.
struct TileSource {
  int64_t at;  // In either cache.
  int first;
  int last;
  int first_feature;  // Of the values.
};

// Heads of up to Size features, padded with zeros. Both halves are [summed index][result index],
// and eight more columns keep their rows in different banks.
template <int Size>
struct Tile {
  static constexpr int kPositions = Size <= 128 ? 64 : 32;
  // A warp has no registers for the whole mix of a larger head, so blocks take a slice each.
  static constexpr int kSlice = Size <= 256 ? Size : 128;
  static_assert(kPage % kPositions == 0);

  alignas(16) __half keys[Size][kPositions + 8];
  alignas(16) __half values[kPositions][kSlice + 8];

  __device__ void start_loading(const Problem& problem, const TileSource& source) {
    if (problem.has_int8_cache) return load_int8(problem, source);
    const auto copy_with = [&](const auto& copy) {
      const __half* keys = static_cast<const __half*>(problem.keys) + source.at;
      const __half* values = static_cast<const __half*>(problem.values) + source.at;
      each_of_keys(problem, source, [&](__half* target, int at, int /*offset*/, bool inside) {
        copy(target, keys + at, inside);
      });
      each_of_values(problem, source, [&](__half* target, int at, int /*offset*/, bool inside) {
        copy(target, values + at, inside);
      });
    };
    if (!problem.has_aligned_caches) {
      return copy_with([](__half* target, const __half* cells, bool inside) {
#pragma unroll 1
        for (int i = 0; i < 8; ++i) target[i] = inside ? cells[i] : __half{};
      });
    }
    copy_with([](__half* target, const __half* cells, bool inside) {
      copy_or_zero(target, cells, inside);
    });
    commit_copies();
  }

 private:
  // These call body(target, first cell, first position, inside) for this thread's runs of 8 cells.
  template <class Body>
  __device__ void each_of_keys(const Problem& problem, const TileSource& source, const Body& body) {
#pragma unroll 4
    for (int done = 0; done < Size * kPositions / 8; done += kTileThreads) {
      const int feature = (done + threadIdx.x) / (kPositions / 8);
      const int offset = threadIdx.x % (kPositions / 8) * 8;
      const int in_block = offset % kKeyBlock;
      body(&keys[feature][offset],
           (offset - in_block) * problem.shape.pitch + feature * kKeyBlock + in_block, offset,
           feature < problem.shape.size && offset <= source.last);
    }
  }

  template <class Body>
  __device__ void each_of_values(const Problem& problem, const TileSource& source,
                                 const Body& body) {
#pragma unroll 4
    for (int done = 0; done < kSlice * kPositions / 8; done += kTileThreads) {
      const int offset = (done + threadIdx.x) / (kSlice / 8);
      const int column = threadIdx.x % (kSlice / 8) * 8;
      const int feature = source.first_feature + column;
      body(&values[offset][column], offset * problem.shape.pitch + feature, offset,
           feature < problem.shape.size && offset >= source.first && offset <= source.last);
    }
  }

  __device__ void load_int8(const Problem& problem, const TileSource& source) {
    const auto word = [&](const void* cache, int at, bool inside) {
      const uint8_t* cells = static_cast<const uint8_t*>(cache) + source.at + at;
      uint32_t bits = 0;
      if (problem.has_aligned_caches) return inside ? *reinterpret_cast<const uint32_t*>(cells) : 0;
#pragma unroll 1
      for (int i = 0; inside && i < 4; ++i) bits |= uint32_t{cells[i]} << 8 * i;
      return bits;
    };
    const auto store = [](__half* target, uint2 codes, const auto& scale_of) {
      const uint2 halves[2] = {widen_codes(codes.x), widen_codes(codes.y)};
      Vector<uint32_t, 4> words;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = widen_pair<__half>(i % 2 == 0 ? halves[i / 2].x : halves[i / 2].y);
        words[i] = round_pair<__half>({pair.x * scale_of(2 * i), pair.y * scale_of(2 * i + 1)});
      }
      *reinterpret_cast<Vector<uint32_t, 4>*>(target) = words;
    };
    const int size = problem.shape.size;
    const int pitch = problem.shape.pitch;

    const int own = threadIdx.x % (kPositions / 8) * 8;  // A thread's keys are all at these 8.
    const int in_block = own % kKeyBlock;
    float scales[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int at =
          (own - in_block) * pitch + size * kKeyBlock + (in_block + i) * kScaleCells<int8_t>;
      scales[i] = __uint_as_float(word(problem.keys, at, own <= source.last));
    }
    each_of_keys(problem, source, [&](__half* target, int at, int /*offset*/, bool inside) {
      store(target, {word(problem.keys, at, inside), word(problem.keys, at + 4, inside)},
            [&](int i) { return scales[i]; });
    });
    each_of_values(problem, source, [&](__half* target, int at, int offset, bool inside) {
      const float scale = __uint_as_float(word(problem.values, offset * pitch + size, inside));
      store(target, {word(problem.values, at, inside), word(problem.values, at + 4, inside)},
            [&](int /*i*/) { return scale; });
    });
  }
};

}  // namespace opkiln::ops::attend
