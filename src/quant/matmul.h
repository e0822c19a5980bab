// The instruction sets' versions of the products in opkiln/packed_weight.h.
#pragma once

#include "opkiln/packed_weight.h"

namespace opkiln::quant {

// Points `rounded` at scratch memory with x as Activations::kInt8PerToken leaves it, in float32.
Status round_tokens(const TensorView& x, TensorView& rounded, Context& context);

Status matmul_reference(const TensorView& x, const PackedWeight& weight,
                        const std::optional<TensorView>& bias, Activations activations,
                        const TensorView& y, Context& context);
Status matmul_backward_reference(const TensorView& grad_y, const PackedWeight& weight,
                                 const TensorView& grad_x, Context& context);

OPKILN_DECLARE_SIMD(decltype(matmul_reference) matmul)
OPKILN_DECLARE_SIMD(decltype(matmul_backward_reference) matmul_backward)

}  // namespace opkiln::quant
