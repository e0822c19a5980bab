// What the kernels for 8-bit codes share.
#pragma once

#include <cstdint>
#include <utility>

#include "kernels/cpu/float_rows.h"
#include "ops/aqlm/aqlm.h"

namespace opkiln::ops::OPKILN_SIMD {

inline constexpr int kEntries = 256;

// The entry of Floats values that byte `index` of `codes` picks from `table`. A rotation and a mask
// leave the code times what an x86 address can't multiply by. Loading each code would take as many
// instructions, and loads are what these kernels run out of.
template <int Floats>
OPKILN_ALWAYS_INLINE const float* entry_of(const float* table, uint64_t codes, int index) {
  constexpr int kShift = __builtin_ctz(Floats / 2);
  const unsigned rotation = (8U * index - kShift) % 64;
  const uint64_t rotated = codes >> rotation | codes << (64 - rotation) % 64;
  return table + 2 * (rotated & 255U << kShift);
}

// Points `books` at floats [book][kEntries][in_group]. A small codebook repeats, which takes each
// code modulo its entries.
inline Status widen_codebooks(const AqlmWeightArgs& args, Context& context, float*& books) {
  cpu::OPKILN_SIMD::FloatRows source(args.codebooks);
  const int64_t book_size = kEntries * source.columns;
  source.rows = args.codebooks.size(0);
  source.columns *= args.codebooks.size(1);
  OPKILN_TRY(context.scratch(books, source.rows * book_size));
  for (int64_t at = 0; at < source.rows * book_size; at += source.columns) {
    source.load(at / book_size, 0, source.columns, books + at);
  }
  return Status::success();
}

// The column of scales, read as one row.
inline cpu::OPKILN_SIMD::FloatRows scales_as_row(const AqlmWeightArgs& args) {
  cpu::OPKILN_SIMD::FloatRows scales(args.scales);
  std::swap(scales.rows, scales.columns);
  return scales;
}

}  // namespace opkiln::ops::OPKILN_SIMD
