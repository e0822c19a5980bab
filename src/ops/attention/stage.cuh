// Sixteen positions of one key head in shared memory. One warp copies its keys, and one its values.
#pragma once

#include "ops/attention/problem.cuh"

namespace opkiln::ops::attend {

// A block of the cache. What is not seen may never have been written. A mask deals with such a key,
// but a value must be zero, since a NaN would survive a weight of zero.
struct BlockSource {
  int64_t at;     // In either cache.
  unsigned seen;  // A bit for each position.
  bool is_held;   // Or it reads as zeros.

  // The block at position `start`, which is in `page`, for those who see `first` up to `end`.
  __device__ BlockSource(const Problem& problem, int key_head, int page, int start, int first,
                         int end) {
    const auto before = [&](int position) {
      return (1U << min(max(position - start, 0), kKeyBlock)) - 1;
    };
    const int place = problem.place_in(page, start);
    at = problem.shape.value_at(key_head, place);
    seen = before(end) & ~before(first);
    is_held = seen != 0 && place != kNowhere;
  }
};

// These start to copy 16 bytes, or zeros unless `inside`, in which case `global` may be anything.
struct AlignedCopy {
  __device__ void operator()(uint4& shared, const void* global, bool inside) const {
    asm volatile(
        "{ .reg .pred skip; setp.eq.b32 skip, %2, 0;\n"
        "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip; }" ::"r"(shared_address(&shared)),
        "l"(global), "r"(static_cast<int>(inside))
        : "memory");
  }
};

struct BytewiseCopy {
  __device__ void operator()(uint4& shared, const void* global, bool inside) const {
#pragma unroll 1
    for (int i = 0; i < 16; ++i) {
      reinterpret_cast<char*>(&shared)[i] = inside ? static_cast<const char*>(global)[i] : 0;
    }
  }
};

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

__device__ inline Fragment transposed_fragment(const void* row) {
  const uint4 words = load_transposed(row);
  return {words.x, words.y, words.z, words.w};
}

// key(i) is sixteen positions by the features from 16i on, and value(i) sixteen features by the
// positions. Each is the tensor cores' operand A, and also operand B twice over, in words e and
// e + 2. Row 8e + j of them is position_of(e, j) and feature_of(i, e, j). Heads of up to Size
// features are padded, with nothing that isn't finite.
//
// Chunks of 16 bytes are swizzled within their lines, as wgmma reads them. Copies to padded rows
// are slow.
template <int Size, class Cell>
class Stage {
 public:
  static constexpr bool kIsScaled = false;
  static constexpr float kValueGain = 1;

  template <class Copy = AlignedCopy>
  __device__ void start_keys(const Problem& problem, const BlockSource& source, Copy copy = {}) {
    const Cell* first = static_cast<Cell*>(problem.keys) + source.at + 8 * lane();
    const int size = source.is_held ? problem.shape.size : 0;
#pragma unroll
    for (int i = 0; i < Size / 16; ++i) {
      copy(keys_[i][lane() ^ (lane() / 8 % 2)], first + 16 * i * kKeyBlock, 16 * i < size);
    }
  }

  template <class Copy = AlignedCopy>
  __device__ void start_values(const Problem& problem, const BlockSource& source, Copy copy = {}) {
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
        copy(values_[line][done + row][(lane() % 8) ^ (done % 8 + row)],
             first + done * size + 64 * line,
             (seen >> done & 1) != 0 && 64 * line + lane() % 8 * 8 < size);
      }
    }
  }

  __device__ Fragment key(int i) const {
    const int chunk = lane() / 16 * 16 + lane() % 8 * 2 + lane() / 8 % 2;
    return transposed_fragment(&keys_[i][chunk ^ (chunk / 8 % 2)]);
  }
  __device__ Fragment value(const Problem& /*problem*/, unsigned i) const {
    const int chunk = i % 4 * 2 + lane() / 8 % 2;
    return transposed_fragment(&values_[i / 4][lane() / 16 * 8 + lane() % 8][chunk ^ (lane() % 8)]);
  }
  __device__ static int position_of(int e, int j) { return 8 * e + j; }
  __device__ static int feature_of(int i, int e, int j) { return 16 * i + 8 * e + j; }

  __device__ float scaled_score(const Problem& /*problem*/, int /*position*/, float score) const {
    return score;
  }
  __device__ float scaled_weight(const Problem& /*problem*/, int /*position*/, float weight) const {
    return weight;
  }

  // For wgmma, if the stage starts at a multiple of 1024: sixteen features of the keys of this
  // stage and those after it, and the values from a multiple of 64 features on.
  __device__ uint64_t describe_keys(int i) const {
    constexpr uint64_t kSwizzle32 = 3;
    return describe(keys_, kSwizzle32, sizeof(Stage), sizeof(keys_[0]) / 2) + i * kWarpSize;
  }
  __device__ uint64_t describe_values(unsigned feature) const {
    constexpr uint64_t kSwizzle128 = 1;
    return describe(values_[feature / 64], kSwizzle128, sizeof(values_[0]), sizeof(values_[0]) / 2);
  }

 private:
  // The strides are to the rest of a row, past the swizzle's width, and to the next eight rows.
  __device__ static uint64_t describe(const void* rows, uint64_t swizzle, uint64_t along,
                                      uint64_t down) {
    return swizzle << 62 | down / 16 << 32 | along / 16 << 16 |
           (shared_address(rows) & 0x3ffffU) / 16;
  }

  uint4 keys_[Size / 16][kWarpSize];
  uint4 values_[Size / 64][kKeyBlock][8];
};

// The codes go to the tensor cores as they are, and the scales into scores and weights.
template <int Size>
class Stage<Size, int8_t> {
 public:
  static constexpr bool kIsScaled = true;
  // With it, a weight times a scale has about the range of the values, which float16 holds.
  static constexpr float kValueGain = 64;

  template <class Copy = AlignedCopy>
  __device__ void start_keys(const Problem& problem, const BlockSource& source, Copy copy = {}) {
    start(keys_, problem.keys, problem.shape.pitch, source, copy);
  }
  template <class Copy = AlignedCopy>
  __device__ void start_values(const Problem& problem, const BlockSource& source, Copy copy = {}) {
    start(values_, problem.values, problem.shape.pitch, source, copy);
  }

  // Transposed as pairs, a word has two positions of two features.
  __device__ Fragment key(int i) const {
    const Fragment both = transposed_fragment(&keys_[i / 2 * kWarpSize + lane()]);
    return widened(__byte_perm(both.words[i % 2 * 2], 0, 0x3120),
                   __byte_perm(both.words[i % 2 * 2 + 1], 0, 0x3120));
  }
  __device__ Fragment value(const Problem& problem, unsigned i) const {
    const auto codes = [&](int h) {
      const int position = lane() % 4 * 4 + h;
      const int word = i / 2 * 8 + lane() / 4;
      return __byte_perm(value_word(problem, position, word),
                         value_word(problem, position + 2, word), i % 2 == 0 ? 0x5140 : 0x7362);
    };
    return widened(codes(0), codes(1));
  }
  __device__ static int position_of(int e, int j) { return 2 * j + e; }
  __device__ static int feature_of(int i, int e, int j) {
    return i / 2 * 32 + 4 * j + i % 2 * 2 + e;
  }

  __device__ float scaled_score(const Problem& problem, int position, float score) const {
    return score * reinterpret_cast<const float*>(keys_ + problem.shape.size)[position];
  }
  // The scale of a position that is masked may be NaN.
  __device__ float scaled_weight(const Problem& problem, int position, float weight) const {
    const float scale = __uint_as_float(value_word(problem, position, problem.shape.size / 4));
    return weight == 0 ? 0 : weight * (scale * kValueGain);
  }

 private:
  static constexpr int kChunks = Size + kScaleCells<int8_t>;

  template <class Copy>
  __device__ static void start(uint4* chunks, const void* cache, int count,
                               const BlockSource& source, Copy copy) {
    const int8_t* first = static_cast<const int8_t*>(cache) + source.at + 16 * lane();
#pragma unroll
    for (int done = 0; done < kChunks; done += kWarpSize) {
      const int index = done + lane();
      if (index < kChunks) copy(chunks[index], first + 16 * done, source.is_held && index < count);
    }
  }

  __device__ uint32_t value_word(const Problem& problem, int position, int word) const {
    return reinterpret_cast<const uint32_t*>(values_)[position * (problem.shape.pitch >> 2) + word];
  }

  // Eight codes as float16, exactly: beside 1024, a float16's last place is worth 1.
  __device__ static Fragment widened(uint32_t first, uint32_t second) {
    const auto pair = [](uint32_t codes, uint32_t selector) {
      const uint32_t biased = __byte_perm(codes ^ 0x80808080U, 0x64646464U, selector);
      return as_word(__hsub2(as_pair<__half>(biased), as_pair<__half>(0x64806480U)));
    };
    return {pair(first, 0x4140), pair(first, 0x4342), pair(second, 0x4140), pair(second, 0x4342)};
  }

  uint4 keys_[kChunks];
  uint4 values_[kChunks];
};

}  // namespace opkiln::ops::attend
