// The packed layout, version 1: the same bytes on every device. docs/format.md has the diagram.
//
// A tile is 16 rows by 32 columns, stored as `bits` lines. A line is one 32-bit word for each row.
#pragma once

#include <cstdint>

#include "opkiln/macros.h"

namespace opkiln::quant {

inline constexpr int kLayoutVersion = 1;
inline constexpr int kTileRows = 16;
inline constexpr int kTileColumns = 32;
inline constexpr int kSuperGroupSize = 256;

// A code is split into planes of 4, 2 or 1 bits, low bits first. This is the width of the plane
// that starts at bit `low`. A plane takes as many lines as it has bits, so its first is line `low`.
OPKILN_HOST_DEVICE constexpr int plane_width(int bits, int low) {
  return bits - low >= 4 ? 4 : (bits - low >= 2 ? 2 : 1);
}

inline constexpr int kMaxPlanes = 3;

// The first bit of a plane, or `bits` past the last one. A loop over kMaxPlanes always unrolls.
OPKILN_HOST_DEVICE constexpr int plane_start(int bits, int plane) {
  const int second = plane_width(bits, 0);
  const int third = second < bits ? second + plane_width(bits, second) : bits;
  return plane == 0 ? 0 : (plane == 1 ? second : third);
}

// The column of nibble `p` of line `j` in a 4-bit plane.
OPKILN_HOST_DEVICE constexpr int column_of(int j, int p) { return 8 * (p % 4) + 2 * j + p / 4; }

struct BitPosition {
  int line;
  int bit;
};

// Where a plane keeps column `k`. A narrower plane folds the four lines into each nibble.
OPKILN_HOST_DEVICE constexpr BitPosition locate(int bits, int low, int k) {
  const int j = k % 8 / 2;
  const int p = k / 8 + 4 * (k % 2);
  const int width = plane_width(bits, low);
  return {low + j * width / 4, 4 * p + j * width % 4};
}

// `words` points at one row's word in the first line of a tile.
OPKILN_HOST_DEVICE inline int read_code(const uint32_t* words, int bits, int k) {
  uint32_t code = 0;
  for (int plane = 0; plane < kMaxPlanes; ++plane) {
    const int low = plane_start(bits, plane);
    if (low == bits) continue;
    const BitPosition at = locate(bits, low, k);
    const uint32_t mask = (1U << plane_width(bits, low)) - 1;
    code |= ((words[at.line * kTileRows] >> at.bit) & mask) << low;
  }
  return static_cast<int>(code);
}

// The code's bits must still be zero.
OPKILN_ALWAYS_INLINE void write_code(uint32_t* words, int bits, int k, uint32_t code) {
  for (int plane = 0; plane < kMaxPlanes; ++plane) {
    const int low = plane_start(bits, plane);
    if (low == bits) continue;
    const BitPosition at = locate(bits, low, k);
    const uint32_t mask = (1U << plane_width(bits, low)) - 1;
    words[at.line * kTileRows] |= ((code >> low) & mask) << at.bit;
  }
}

}  // namespace opkiln::quant
