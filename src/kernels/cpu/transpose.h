#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "opkiln/simd.h"

namespace opkiln::cpu::OPKILN_SIMD {

using simd::kLanes;
using simd::U32;
using Lanes = std::make_integer_sequence<int, kLanes>;

// Within each four lanes, alternates runs of Run lanes from the low or high halves of a and b.
template <int Run, int Half, int... Lane>
OPKILN_ALWAYS_INLINE U32 interleave(U32 a, U32 b, std::integer_sequence<int, Lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b,
                                 (Lane / Run % 2 * kLanes + Lane / 4 * 4 + 2 * Half +
                                  (Run == 1 ? Lane % 4 / 2 : Lane % 2))...);
}

// The even or odd lanes of a, then those of b.
template <int Parity, int... Lane>
OPKILN_ALWAYS_INLINE simd::F32 every_other(simd::F32 a, simd::F32 b,
                                           std::integer_sequence<int, Lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (2 * Lane + Parity)...);
}

// The even or odd groups of four lanes of a, then those of b.
template <int Parity, int... Lane>
OPKILN_ALWAYS_INLINE U32 alternate_groups(U32 a, U32 b,
                                          std::integer_sequence<int, Lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (Lane / 4 * 8 + 4 * Parity + Lane % 4)...);
}

// Lane i combines the lanes of vectors[i], for a third of the cost of reducing each alone. Most of
// the shuffles stay within four lanes, where they are cheapest.
template <int Count = kLanes, class Vector, class Combine>
OPKILN_ALWAYS_INLINE Vector reduce_each(const Vector* vectors, const Combine& combine) {
  if constexpr (Count == 1) {
    return *vectors;
  } else {
    const auto a = bit_cast<U32>(reduce_each<Count / 2>(vectors, combine));
    const auto b = bit_cast<U32>(reduce_each<Count / 2>(vectors + Count / 2, combine));
    if constexpr (Count <= 4) {
      return combine(bit_cast<Vector>(interleave<Count / 2, 0>(a, b, Lanes{})),
                     bit_cast<Vector>(interleave<Count / 2, 1>(a, b, Lanes{})));
    } else {
      return combine(bit_cast<Vector>(alternate_groups<0>(a, b, Lanes{})),
                     bit_cast<Vector>(alternate_groups<1>(a, b, Lanes{})));
    }
  }
}

// Transposes the square of words that each four lanes of four vectors make.
OPKILN_ALWAYS_INLINE void transpose_fours(U32* four) {
  const U32 low01 = interleave<1, 0>(four[0], four[1], Lanes{});
  const U32 low23 = interleave<1, 0>(four[2], four[3], Lanes{});
  const U32 high01 = interleave<1, 1>(four[0], four[1], Lanes{});
  const U32 high23 = interleave<1, 1>(four[2], four[3], Lanes{});
  four[0] = interleave<2, 0>(low01, low23, Lanes{});
  four[1] = interleave<2, 1>(low01, low23, Lanes{});
  four[2] = interleave<2, 0>(high01, high23, Lanes{});
  four[3] = interleave<2, 1>(high01, high23, Lanes{});
}

// Transposes a square of words: first within each four lanes, then those groups as wholes.
OPKILN_ALWAYS_INLINE void transpose(U32 (&rows)[kLanes]) {
  OPKILN_UNROLL
  for (int first = 0; first < kLanes; first += 4) transpose_fours(rows + first);
  OPKILN_UNROLL
  for (int round = 0; round < kLanes / 8; ++round) {
    U32 dealt[kLanes];
    OPKILN_UNROLL
    for (int index = 0; index < kLanes / 2; ++index) {
      const int first = index / 4 * 8 + index % 4;
      dealt[index] = alternate_groups<0>(rows[first], rows[first + 4], Lanes{});
      dealt[index + kLanes / 2] = alternate_groups<1>(rows[first], rows[first + 4], Lanes{});
    }
    OPKILN_UNROLL
    for (int index = 0; index < kLanes; ++index) rows[index] = dealt[index];
  }
}

// Transposes a matrix of `rows` x `columns` into one of `columns` x `rows`, converting its
// elements. Strides lead from one row to the next.
template <class From, class To>
void copy_transposed(const From* source, int64_t source_stride, To* target, int64_t target_stride,
                     int64_t rows, int64_t columns) {
  using Vector = decltype(simd::load(source));
  if (rows < kLanes || columns < kLanes) {
    using Element = std::conditional_t<std::is_integral_v<From>, From, float>;
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        target[column * target_stride + row] = To(Element(source[row * source_stride + column]));
      }
    }
    return;
  }
  // The last square each way overlaps the one before it.
  for (int64_t next_row = 0; next_row < rows; next_row += kLanes) {
    const int64_t row = std::min(next_row, rows - kLanes);
    for (int64_t next_column = 0; next_column < columns; next_column += kLanes) {
      const int64_t column = std::min(next_column, columns - kLanes);
      const From* from = source + row * source_stride + column;
      To* to = target + column * target_stride + row;
      U32 square[kLanes];
      OPKILN_UNROLL
      for (int i = 0; i < kLanes; ++i)
        square[i] = bit_cast<U32>(simd::load(from + i * source_stride));
      transpose(square);
      OPKILN_UNROLL
      for (int i = 0; i < kLanes; ++i)
        simd::store(to + i * target_stride, bit_cast<Vector>(square[i]));
    }
  }
}

}  // namespace opkiln::cpu::OPKILN_SIMD
