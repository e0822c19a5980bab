// Sorts the boxes, then takes them a batch at a time. The whole GPU tests a batch against the boxes
// kept so far and against itself; one SIMD group then settles it. So memory is linear, and the host
// needs to know nothing until the end.
#pragma METAL fp contract(off)

#include "kernels/metal/tensors.metal.h"
// After Metal's library, whose functions they call.
#include "ops/nms/nms_batches.h"
#include "ops/nms/nms_math.h"

using namespace opkiln;
using namespace opkiln::nms_batches;

// By its bits, since the GPU may take a denormal for zero. -0 becomes 0.
inline uint bits_of(float value) {
  const uint bits = as_type<uint>(value);
  return (bits << 1) == 0 ? 0 : bits;
}

// Rising keys are the order of comes_before(). The low half is the index, so no two are equal.
inline ulong sort_key(float score, uint index) {
  const uint bits = bits_of(score);
  const uint falling = isnan(score) ? 0 : ((bits >> 31) != 0 ? bits : bits ^ 0x7fffffffU);
  return (static_cast<ulong>(falling) << 32) | index;
}

inline int index_in(ulong key) { return static_cast<int>(key & 0xffffffffU); }

kernel void nms_start(device long* kept) { *kept = 0; }

kernel void nms_make_keys(device const void* scores, device ulong* keys, device long* keep,
                          constant ulong& dtypes, constant uint& count,
                          uint index [[thread_position_in_grid]]) {
  if (index >= count) return;
  keys[index] = sort_key(load_float(scores, dtype_at(dtypes, 0), index), index);
  keep[index] = -1;
}

struct Boxes {
  Floats corners;
  device const void* idxs;
  DType idxs_dtype;
  float threshold;

  ops::Box<float> operator[](long index) const {
    const float4 box = corners.four(4 * index);
    return {box.x, box.y, box.z, box.w};
  }

  long category(long index) const {
    if (idxs_dtype == DType::kOther) return 0;
    if (is_float(idxs_dtype)) return bits_of(load_float(idxs, idxs_dtype, index));
    return load_integer(idxs, idxs_dtype, index);
  }

  bool suppresses(long other, long index, ops::Box<float> box) const {
    return ops::intersection_over_union((*this)[other], box) > threshold &&
           category(other) == category(index);
  }
};

// Fills rivals[row][box of the batch]. In the first kWords rows, bit i says that box 32 * row + i
// of the batch comes earlier and would suppress it. Each later row says whether a share of the kept
// boxes does.
kernel void nms_test_batch(device const void* corners, device const void* idxs,
                           device const ulong* keys, device const long* keep,
                           device const long* kept, device uint* rivals, constant ulong& dtypes,
                           constant float& threshold, constant int2& batch, constant int& shares,
                           uint2 position [[thread_position_in_grid]]) {
  const int slot = position.x;
  const int row = position.y;
  if (slot >= batch.y || (row < kWords && row > slot / 32)) return;
  const Boxes boxes = {{corners, dtype_at(dtypes, 0)}, idxs, dtype_at(dtypes, 1), threshold};
  device const ulong* order = keys + batch.x;
  const int index = index_in(order[slot]);
  const ops::Box<float> box = boxes[index];
  uint found = 0;
  if (row < kWords) {
    for (int other = 32 * row; other < min(32 * row + 32, slot); ++other) {
      if (boxes.suppresses(index_in(order[other]), index, box)) found |= 1U << (other % 32);
    }
  } else {
    const int count = static_cast<int>(*kept);
    for (int other = row - kWords; other < count && found == 0; other += shares) {
      found = boxes.suppresses(keep[other], index, box) ? 1 : 0;
    }
  }
  rivals[row * kBatch + slot] = found;
}

inline uint lanes_where(bool condition, uint lane) { return simd_or(condition ? 1U << lane : 0U); }

// One SIMD group, which settles 32 boxes at a time.
kernel void nms_settle_batch(device const ulong* keys, device const uint* rivals, device long* keep,
                             device long* kept, constant int2& batch, constant int& shares,
                             uint lane [[thread_index_in_simdgroup]]) {
  uint survivors[kWords];
  long count = *kept;
  for (int word = 0; 32 * word < batch.y; ++word) {
    const int slot = 32 * word + lane;
    uint beaten = slot < batch.y ? 0 : 1;
    uint neighbours = 0;
    if (slot < batch.y) {
      for (int share = 0; share < shares; ++share)
        beaten |= rivals[(kWords + share) * kBatch + slot];
      for (int row = 0; row < word; ++row) beaten |= rivals[row * kBatch + slot] & survivors[row];
      neighbours = rivals[word * kBatch + slot];
    }
    // A box depends only on earlier ones, so each round fixes at least one more for good.
    uint guess = 0;
    uint next = lanes_where(beaten == 0, lane);
    while (next != guess) {
      guess = next;
      next = lanes_where((beaten | (neighbours & guess)) == 0, lane);
    }
    survivors[word] = guess;
    if (((guess >> lane) & 1U) != 0) {
      keep[count + popcount(guess & ((1U << lane) - 1))] = index_in(keys[batch.x + slot]);
    }
    count += popcount(guess);
  }
  simdgroup_barrier(mem_flags::mem_device);
  if (lane == 0) *kept = count;
}
