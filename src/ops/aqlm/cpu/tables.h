// Two ways to sum lookups in tables of 256 floats. Each one stores tables in its own form.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/cpu/barriers.h"
#include "kernels/cpu/float_rows.h"
#include "opkiln/simd.h"
#include "ops/aqlm/cpu/byte_codes.h"

namespace opkiln::ops::OPKILN_SIMD {

inline constexpr int kPieceBytes = 16;
inline constexpr int kLineBytes = 64;
inline constexpr int kBlockRows = 256;

using Table = float[kEntries];
// Sixteen codes of each row of a block, copied together because rows a power of two apart would
// compete for the same cache sets.
using Piece = uint8_t[kBlockRows][kPieceBytes];
using Pieces = Piece[kLineBytes / kPieceBytes];

// The codes of up to kBlockRows rows, at the positions of one slab.
struct Block {
  const uint8_t* codes;
  int64_t stride;
  int rows;
  int bytes;

  void prefetch_next(int row, int slab_bytes) const {
    cpu::OPKILN_SIMD::prefetch<2>(codes, (kBlockRows + row) * stride, slab_bytes);
  }
};

// One load for each lookup, and a core does two a cycle. Gathers are no quicker.
struct LoadedTables {
  // Past this, expanding groups of 8 once is cheaper than a set of tables for each token.
  static constexpr int kMostTokens = 1;
  static constexpr bool kBeatsDirect = false;
  // Two threads' tables and codes fit the 512 KB of L2 that they may share.
  static constexpr int kSlabBytes = 128;

  // Takes four vectors of entries.
  OPKILN_ALWAYS_INLINE static void store(Table& table, int first, const simd::F32* values) {
    OPKILN_UNROLL
    for (int i = 0; i < 4; ++i) simd::store(table + first + i * simd::kLanes, values[i]);
  }

  // Copies a line of each row, from position `first`. Positions past the block's hold code 0.
  static void copy(const Block block, int first, Pieces& pieces) {
    const auto copy_bytes = [&](auto count) {
      for (int row = 0; row < block.rows; ++row) {
        for (int byte = 0; byte < count; byte += kPieceBytes) {
          std::memcpy(pieces[byte / kPieceBytes][row],
                      block.codes + row * block.stride + first + byte,
                      std::min(count - byte, kPieceBytes));
        }
      }
    };
    const bool is_whole_line = block.bytes - first >= kLineBytes;
    if (!is_whole_line || block.rows % kRowsAtOnce != 0) std::memset(pieces, 0, sizeof(pieces));
    if (is_whole_line) {
      copy_bytes(std::integral_constant<int, kLineBytes>{});
    } else {
      copy_bytes(block.bytes - first);
    }
  }

  // Adds the lookups of the piece at position `first` to each row's sum.
  static void add(const Table* tables, const Block block, int first, const Piece& piece,
                  float* sums) {
    // At this pace the next block has been prefetched when this one ends.
    constexpr int kRowsPerPrefetch = kSlabBytes / kTablesAtOnce;
    for (int byte = 0; byte < kPieceBytes; byte += kTablesAtOnce) {
      int ahead = (first + byte) * kBlockRows / kSlabBytes;
      for (int row = 0; row < block.rows; row += kRowsAtOnce) {
        if (row % kRowsPerPrefetch == 0) block.prefetch_next(ahead++, kSlabBytes);
        add_rows(tables + byte, &piece[row][byte], sums + row);
      }
    }
  }

  // Puts a block's sums in row order.
  static void finish(float* /*sums*/) {}

 private:
  static constexpr int kTablesAtOnce = 8;
  static constexpr int kRowsAtOnce = 8;

  // Rows are interleaved, since one row's chain of adds would fill the scheduler while it waits.
  OPKILN_ALWAYS_INLINE static void add_rows(const Table* tables, const uint8_t* codes,
                                            float* sums) {
    float held[kRowsAtOnce];
    OPKILN_UNROLL
    for (int byte = 0; byte < kTablesAtOnce; byte += 4) {
      OPKILN_UNROLL
      for (int row = 0; row < kRowsAtOnce; ++row) {
        size_t four = simd::load_as<uint32_t>(codes + row * kPieceBytes + byte);
        float sum = byte == 0 ? sums[row] : held[row];
        add_two(tables + byte, four, sum);
        four >>= 16;
        add_two(tables + byte + 2, four, sum);
        (byte + 4 < kTablesAtOnce ? held[row] : sums[row]) = sum;
      }
    }
  }

  OPKILN_ALWAYS_INLINE static void add_two(const Table* tables, size_t& codes, float& sum) {
#if defined(__x86_64__)
    // In one of these four registers, either low byte is one instruction away.
    asm volatile("" : "+Q"(codes), "+x"(sum));
#endif
    sum = sum + tables[0][codes & 255] + tables[1][codes >> 8 & 255];
  }
};

#if defined(__AVX512F__)
// Stored as four planes, one for each byte of a float, a table gives 64 exact lookups for eight
// byte permutes and eight unpacks.
class PermutedTables {
 public:
  static constexpr int kMostTokens = 4;
  static constexpr bool kBeatsDirect = true;
  // Equal, so that prefetching one row of the next block at each table keeps pace with this block.
  static constexpr int kSlabBytes = kBlockRows;

  // Of the processors with our AVX-512 level, only Cascade Lake and Cooper Lake lack the permute.
  static bool available() { return __builtin_cpu_supports("avx512vbmi") != 0; }

  OPKILN_ALWAYS_INLINE static void store(Table& table, int first, const simd::F32* values) {
    const simd::I32 even = simd::lane_numbers() * 0x08080808 + 0x06040200;
    __m512i v[4];
    OPKILN_UNROLL
    for (int i = 0; i < 4; ++i) v[i] = bit_cast<__m512i>(values[i]);
    OPKILN_UNROLL
    for (int round = 0; round < 2; ++round) {
      __m512i split[4];
      OPKILN_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto bytes = bit_cast<__m512i>(even + i / 2 * 0x01010101);
        split[i] = permute(bytes, ~__mmask64{0}, v[i % 2 * 2], v[i % 2 * 2 + 1]);
      }
      OPKILN_UNROLL
      for (int i = 0; i < 4; ++i) v[i] = split[i];
    }
    OPKILN_UNROLL
    for (int plane = 0; plane < 4; ++plane) {
      _mm512_storeu_si512(table + (plane * kEntries + first) / 4, v[plane]);
    }
  }

  static void copy(const Block block, int first, Pieces& pieces) {
    const __mmask64 present = ~__mmask64{0} >> std::max(first + kLineBytes - block.bytes, 0);
    for (int row = 0; row < kBlockRows; row += 4) {
      __m512i v[4];
      OPKILN_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int source = std::min(row + i, block.rows - 1);
        v[i] = _mm512_maskz_loadu_epi8(present, block.codes + source * block.stride + first);
      }
      OPKILN_UNROLL
      for (int round = 0; round < 2; ++round) {
        const __m512i split[4] = {
            _mm512_shuffle_i32x4(v[0], v[1], 0x88), _mm512_shuffle_i32x4(v[2], v[3], 0x88),
            _mm512_shuffle_i32x4(v[0], v[1], 0xdd), _mm512_shuffle_i32x4(v[2], v[3], 0xdd)};
        OPKILN_UNROLL
        for (int i = 0; i < 4; ++i) v[i] = split[i];
      }
      OPKILN_UNROLL
      for (int i = 0; i < 4; ++i) _mm512_storeu_si512(pieces[i][row], v[i]);
    }
  }

  static void add(const Table* tables, const Block block, int first, const Piece& piece,
                  float* sums) {
    constexpr int kSteps = kBlockRows / kStepRows;
    __m512i codes[kSteps][kPieceBytes];
    for (int step = 0; step < kSteps; ++step) transpose(piece[step * kStepRows], codes[step]);
    for (int byte = 0; byte < kPieceBytes; ++byte) {
      block.prefetch_next(first + byte, kSlabBytes);
      __m512i held[4][4];
      OPKILN_UNROLL
      for (int i = 0; i < 16; ++i) held[i / 4][i % 4] = _mm512_loadu_si512(tables[byte] + 16 * i);
      OPKILN_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const __m512i code = codes[step][byte];
        const __mmask64 upper = _mm512_movepi8_mask(code);
        __m512i v[4];
        // Each permute replaces only the codes of its half of the table, so nothing is blended.
        OPKILN_UNROLL
        for (int plane = 0; plane < 4; ++plane) {
          const __m512i(&part)[4] = held[plane];
          v[plane] = permute(code, _knot_mask64(upper), part[0], part[1]);
          v[plane] = permute(v[plane], upper, part[2], part[3]);
        }
        zip_bytes(v);
        zip_bytes(v);
        OPKILN_UNROLL
        for (int i = 0; i < 4; ++i) {
          float* sum = sums + step * kStepRows + 16 * i;
          simd::store(sum, simd::load(sum) + bit_cast<simd::F32>(v[i]));
        }
      }
      cpu::memory_barrier();  // Or the sums would take the registers that the table needs.
    }
  }

  // Unpacks stay within 16 bytes, which leaves each 4 x 4 square of sums transposed.
  static void finish(float* sums) {
    for (int row = 0; row < kBlockRows; row += 16) {
      const simd::F32 v = simd::load(sums + row);
      simd::store(sums + row, __builtin_shufflevector(v, v, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14,
                                                      3, 7, 11, 15));
    }
  }

 private:
  static constexpr int kStepRows = 64;

  // Replaces the chosen `indices` with those bytes of a and b. It is assembly because the intrinsic
  // would need VBMI enabled in all its callers, which processors without VBMI also run.
  OPKILN_ALWAYS_INLINE static __m512i permute(__m512i indices, __mmask64 chosen, __m512i a,
                                              __m512i b) {
    asm("vpermi2b %3, %2, %0%{%1%}" : "+v"(indices) : "Yk"(chosen), "v"(a), "v"(b));
    return indices;
  }

  // Within each 16 bytes, log2(Count) of these interleave the vectors byte by byte.
  template <int Count>
  OPKILN_ALWAYS_INLINE static void zip_bytes(__m512i (&v)[Count]) {
    __m512i zipped[Count];
    OPKILN_UNROLL
    for (int i = 0; i < Count / 2; ++i) {
      zipped[2 * i] = _mm512_unpacklo_epi8(v[i], v[i + Count / 2]);
      zipped[2 * i + 1] = _mm512_unpackhi_epi8(v[i], v[i + Count / 2]);
    }
    OPKILN_UNROLL
    for (int i = 0; i < Count; ++i) v[i] = zipped[i];
  }

  // From sixteen codes of each of 64 rows, to one vector for each position.
  OPKILN_ALWAYS_INLINE static void transpose(const uint8_t* rows, __m512i (&codes)[kPieceBytes]) {
    __m512i v[kPieceBytes];
    OPKILN_UNROLL
    for (int i = 0; i < kPieceBytes; ++i) v[i] = _mm512_loadu_si512(rows + 64 * i);
    OPKILN_UNROLL
    for (int round = 0; round < 4; ++round) zip_bytes(v);
    OPKILN_UNROLL
    for (int i = 0; i < kPieceBytes; ++i) codes[i] = v[i];
  }
};
#endif

}  // namespace opkiln::ops::OPKILN_SIMD
