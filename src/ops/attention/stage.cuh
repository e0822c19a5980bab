// Sixteen positions of one key head, in shared memory that one warp fills and reads. Keys and
// values are copied apart, so that one is on its way while the other is used.
#pragma once

#include "ops/attention/problem.cuh"

namespace opkiln::ops::attend {

// A block of the cache. What is not seen may never have been written. A mask deals with such a key,
// but a value must be zero, since a NaN would survive a weight of zero.
struct BlockSource {
  int64_t at;     // In either cache.
  unsigned seen;  // A bit for each position.
  bool is_held;   // Or it reads as zeros.
};

__device__ inline Fragment transposed_fragment(const void* row) {
  const uint4 words = load_transposed(row);
  return {words.x, words.y, words.z, words.w};
}

// Both halves are the tensor cores' operand A: key(i) is sixteen positions by the features from 16i
// on, and value(i) sixteen features by the positions. Rows g and g + 8 of those are position_of(e)
// and feature_of(i, e). Heads of up to Size features are padded, with nothing that isn't finite.
//
// Chunks of 16 bytes are swizzled within their lines, since copies to padded rows are slow.
template <int Size, class Cell>
class Stage {
 public:
  static constexpr float kValueGain = 1;

  __device__ void start_keys(const Problem& problem, const BlockSource& source) {
    const auto* chunks =
        reinterpret_cast<const uint4*>(static_cast<Cell*>(problem.keys) + source.at) + lane();
    const int size = source.is_held ? problem.shape.size : 0;
#pragma unroll
    for (int i = 0; i < Size / 16; ++i) {
      copy_or_zero(&keys_[i][lane() ^ (lane() / 8 % 2)], chunks + i * kWarpSize, 16 * i < size);
    }
  }

  __device__ void start_values(const Problem& problem, const BlockSource& source) {
    constexpr int kRows = kWarpSize / 8;
    const int size = problem.shape.size;
    const int row = lane() / 8;
    const Cell* first =
        static_cast<Cell*>(problem.values) + source.at + (row * size + lane() % 8 * 8);
    const unsigned seen = source.is_held ? source.seen >> row : 0;
#pragma unroll
    for (int done = 0; done < kKeyBlock; done += kRows) {
#pragma unroll
      for (int line = 0; line < Size / 64; ++line) {
        copy_or_zero(&values_[done + row][line][(lane() % 8) ^ (done % 8 + row)],
                     first + done * size + 64 * line,
                     (seen >> done & 1) != 0 && 64 * line + lane() % 8 * 8 < size);
      }
    }
  }

  __device__ Fragment key(int i) const {
    const int chunk = lane() / 16 * 16 + lane() % 8 * 2 + lane() / 8 % 2;
    return transposed_fragment(&keys_[i][chunk ^ (chunk / 8 % 2)]);
  }
  __device__ Fragment value(const Problem& /*problem*/, int i) const {
    const int chunk = i % 4 * 2 + lane() / 8 % 2;
    return transposed_fragment(&values_[lane() / 16 * 8 + lane() % 8][i / 4][chunk ^ (lane() % 8)]);
  }
  __device__ static int position_of(int e) { return lane() / 4 + 8 * e; }
  __device__ static int feature_of(int i, int e) { return 16 * i + lane() / 4 + 8 * e; }
  __device__ float key_scale(const Problem& /*problem*/, int /*e*/) const { return 1; }
  __device__ float value_scale(const Problem& /*problem*/, int /*e*/) const { return 1; }

 private:
  uint4 keys_[Size / 16][kWarpSize];
  uint4 values_[kKeyBlock][Size / 64][8];
};

// The codes go to the tensor cores as they are, and the scales into scores and weights.
template <int Size>
class Stage<Size, int8_t> {
 public:
  // With it, a weight times a scale has about the range of the values, which float16 holds.
  static constexpr float kValueGain = 64;

  __device__ void start_keys(const Problem& problem, const BlockSource& source) {
    start(keys_, problem.keys, problem.shape.pitch, source);
  }
  __device__ void start_values(const Problem& problem, const BlockSource& source) {
    start(values_, problem.values, problem.shape.pitch, source);
  }

  // Transposed as pairs, a word has two positions of two features.
  __device__ Fragment key(int i) const {
    const Fragment both = transposed_fragment(&keys_[i / 2 * kWarpSize + lane()]);
    const uint2 early = widen_codes(__byte_perm(both.words[i % 2 * 2], 0, 0x3120));
    const uint2 late = widen_codes(__byte_perm(both.words[i % 2 * 2 + 1], 0, 0x3120));
    return {early.x, early.y, late.x, late.y};
  }
  __device__ Fragment value(const Problem& problem, int i) const {
    const auto pairs = [&](int h) {
      const int position = lane() % 4 * 4 + h;
      const int word = i / 2 * 8 + lane() / 4;
      return widen_codes(__byte_perm(value_word(problem, position, word),
                                     value_word(problem, position + 2, word),
                                     i % 2 == 0 ? 0x5140 : 0x7362));
    };
    const uint2 early = pairs(0);
    const uint2 late = pairs(1);
    return {early.x, early.y, late.x, late.y};
  }
  __device__ static int position_of(int e) { return lane() / 4 * 2 + e; }
  __device__ static int feature_of(int i, int e) {
    return i / 2 * 32 + lane() / 4 * 4 + i % 2 * 2 + e;
  }
  __device__ float key_scale(const Problem& problem, int e) const {
    return reinterpret_cast<const float*>(keys_ + problem.shape.size)[position_of(e)];
  }
  __device__ float value_scale(const Problem& problem, int e) const {
    return kValueGain *
           __uint_as_float(value_word(problem, position_of(e), problem.shape.size / 4));
  }

 private:
  static constexpr int kChunks = Size + kScaleCells<int8_t>;

  __device__ static void start(uint4* chunks, const void* cache, int count,
                               const BlockSource& source) {
    const auto* first =
        reinterpret_cast<const uint4*>(static_cast<const int8_t*>(cache) + source.at);
#pragma unroll
    for (int done = 0; done < kChunks; done += kWarpSize) {
      const int index = done + lane();
      if (index < kChunks)
        copy_or_zero(&chunks[index], first + index, source.is_held && index < count);
    }
  }
  __device__ uint32_t value_word(const Problem& problem, int position, int word) const {
    return reinterpret_cast<const uint32_t*>(values_)[position * (problem.shape.pitch >> 2) + word];
  }

  uint4 keys_[kChunks];
  uint4 values_[kChunks];
};

}  // namespace opkiln::ops::attend
