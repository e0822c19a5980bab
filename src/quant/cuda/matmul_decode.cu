#include "quant/cuda/decode.cuh"
#include "quant/cuda/kernels.cuh"
#include "quant/cuda/packed_source.cuh"

namespace opkiln::quant::gpu {

Status matmul_decode(const Queue& queue, const PackedWeight& weight, const Input& x,
                     const Output& y) {
  return visit_source(weight, x.dtype,
                      [&](const auto& source) { return decode(queue, source, x, y); });
}

}  // namespace opkiln::quant::gpu
