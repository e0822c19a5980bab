#include "kernels/metal/tensors.metal.h"

using namespace opkiln;

// A threadgroup for each row. Each thread reads back the sums that it stored, so that it normalizes
// them as they were rounded.
kernel void layer_norm(device const void* x, device const void* residual, device const void* weight,
                       device const void* bias, device void* normed, device void* sums,
                       constant ulong& dtypes, constant long& width, constant float& eps,
                       uint row [[threadgroup_position_in_grid]],
                       uint index [[thread_index_in_threadgroup]]) {
  threadgroup float slots[2][tiles::kRowThreads / tiles::kLanes];
  const DType dtype = dtype_at(dtypes, 0);
  const Floats added = {residual, dtype_at(dtypes, 1)};
  const Floats gains = {weight, dtype_at(dtypes, 2)};
  const Floats offsets = {bias, dtype_at(dtypes, 3)};
  const long first = row * width;
  float total = 0.0F;
  for (long at = first + index; at < first + width; at += tiles::kRowThreads) {
    store_float(sums, dtype, at, load_float(x, dtype, at) + (added.exists() ? added[at] : 0.0F));
    total += load_float(sums, dtype, at);
  }
  const float count = static_cast<float>(width);
  const float mean = simd_sum(share_results(simd_sum(total), 0.0F, slots[0], index)) / count;
  float squares = 0.0F;
  for (long at = first + index; at < first + width; at += tiles::kRowThreads) {
    const float centered = load_float(sums, dtype, at) - mean;
    squares = fma(centered, centered, squares);
  }
  squares = simd_sum(share_results(simd_sum(squares), 0.0F, slots[1], index));
  const float scale = precise::rsqrt(squares / count + eps);
  for (long at = first + index; at < first + width; at += tiles::kRowThreads) {
    const float gain = gains.exists() ? gains[at - first] : 1.0F;
    const float offset = offsets.exists() ? offsets[at - first] : 0.0F;
    store_float(normed, dtype, at, fma((load_float(sums, dtype, at) - mean) * scale, gain, offset));
  }
}
