// What the deformable ops' shaders share. The gradient of the planes that points sample needs no
// atomics: a sort lists the points of each cell, and each pixel then adds the shares of the four
// cells around it, always in one order. Cells are the pixels of one plane after another.
#pragma once

#include "kernels/metal/tensors.metal.h"
// After Metal's library, whose functions it calls.
#include "ops/bilinear_point.h"

namespace opkiln {
namespace ops {

// A point that misses its plane sorts last.
inline void file_point(device ulong* keys, device float* shares, uint point, long first_cell,
                       BilinearPoint<float> at, float factor) {
  const ulong cell = at.cell() < 0 ? 0xffffffffUL : static_cast<ulong>(first_cell + at.cell());
  keys[point] = (cell << 32) | point;
  for (int place = 0; place < 4; ++place) {
    shares[4 * static_cast<long>(point) + place] = at.share(place, factor);
  }
}

struct PointLists {
  device const ulong* keys;  // Sorted.
  device const float* shares;
  uint points;

  uint start_of(uint cell) const {
    uint begin = 0;
    uint end = points;
    while (begin < end) {
      const uint middle = (begin + end) / 2;
      if ((keys[middle] >> 32) < cell) {
        begin = middle + 1;
      } else {
        end = middle;
      }
    }
    return begin;
  }

  // gradients.four(point) gives four channels of the gradient of that point's sample.
  template <class Gradients>
  float4 gather(Gradients gradients, uint cell, int row, int column, int width) const {
    float4 sums = float4(0.0F);
    for (int above = 0; above <= min(row, 1); ++above) {
      // A cell's list follows that of the cell to its left.
      const uint last = cell - above * width;
      for (uint at = start_of(column > 0 ? last - 1 : last); at < points; ++at) {
        const uint owner = static_cast<uint>(keys[at] >> 32);
        if (owner > last) break;
        const uint point = static_cast<uint>(keys[at] & 0xffffffffUL);
        const float share = shares[4 * static_cast<long>(point) + 2 * above + (last - owner)];
        if (share != 0) sums += gradients.four(point) * share;
      }
    }
    return sums;
  }
};

}  // namespace ops
}  // namespace opkiln
