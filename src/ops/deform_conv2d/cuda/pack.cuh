// Copies that put one axis of a tensor last, in whole packets of 16 bytes.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "kernels/cuda/divisor.cuh"
#include "kernels/cuda/features.cuh"

namespace opkiln::ops::deform {

// An axis that keeps its elements apart. The source's stride counts those, and the target's
// packets.
struct Axis {
  int64_t size;
  int64_t source_stride;
  int64_t target_stride;
};

// The axis that is packed, as `count` runs that are each padded with zeros.
struct Runs {
  int64_t count;
  int64_t length;
  int64_t source_stride;
};

struct Packing {
  const void* source;
  void* target;
  Axis outer;
  Axis inner;
  Runs runs;
};

// One launch for up to two.
Status pack(const cuda::Queue& queue, DType dtype, std::initializer_list<Packing> packings);

}  // namespace opkiln::ops::deform
