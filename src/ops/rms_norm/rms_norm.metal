#include "kernels/metal/tensors.metal.h"

using namespace opkiln;

// A threadgroup for each row. Each thread reads back the sums that it stored, so that it normalizes
// them as they were rounded.
kernel void rms_norm(device const void* x, device const void* residual, device const void* gains,
                     device void* normed, device void* sums, constant ulong& dtypes,
                     constant long& width, constant float& eps,
                     uint row [[threadgroup_position_in_grid]],
                     uint index [[thread_index_in_threadgroup]]) {
  threadgroup float slots[tiles::kRowThreads / tiles::kLanes];
  const DType dtype = dtype_at(dtypes, 0);
  const Floats added = {residual, dtype_at(dtypes, 1)};
  const long first = row * width;
  float squares = 0.0F;
  for (long at = first + index; at < first + width; at += tiles::kRowThreads) {
    store_float(sums, dtype, at, load_float(x, dtype, at) + (added.exists() ? added[at] : 0.0F));
    const float sum = load_float(sums, dtype, at);
    squares = fma(sum, sum, squares);
  }
  squares = simd_sum(share_results(simd_sum(squares), 0.0F, slots, index));
  const float scale = precise::rsqrt(squares / static_cast<float>(width) + eps);
  for (long at = first + index; at < first + width; at += tiles::kRowThreads) {
    const float gain = load_float(gains, dtype_at(dtypes, 2), at - first);
    store_float(normed, dtype, at, load_float(sums, dtype, at) * scale * gain);
  }
}
