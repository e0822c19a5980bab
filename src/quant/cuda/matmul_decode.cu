#include "quant/cuda/decode.cuh"
#include "quant/cuda/kernels.cuh"
#include "quant/cuda/packed_source.cuh"
#include "quant/visit_bits.h"

namespace opkiln::quant::gpu {

Status matmul_decode(const Queue& queue, const PackedWeight& weight, const Input& x,
                     const Output& y) {
  return visit_bits(weight.bits, [&](auto bits) {
    constexpr int kBits = decltype(bits)::value;
    // Wider codes leave the time for any form.
    if constexpr (kBits >= 2 && kBits <= 4) {
      const PackedSource<kBits, true> source(weight);
      if (source.form.is_symmetric && x.dtype != DType::kFloat32)
        return decode_halves(queue, source, x, y);
    }
    return decode(queue, PackedSource<kBits, false>(weight), x, y);
  });
}

}  // namespace opkiln::quant::gpu
