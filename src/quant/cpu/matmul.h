// y = x w^T + bias for low-bit weights. A few tokens multiply the packed tiles as they stream in;
// many share a panel that is unpacked once.
#pragma once

#include <optional>

#include "opkiln/context.h"
#include "opkiln/tensor_view.h"
#include "quant/cpu/tile_matrix.h"

namespace opkiln::quant::OPKILN_SIMD {

Status matmul_float(const TensorView& x, const TileMatrix& weights,
                    const std::optional<TensorView>& bias, const TensorView& y, Context& context);

// The same, but one token reads the common forms of weight where they lie.
Status matmul_float(const TensorView& x, const PackedMatrix& weights,
                    const std::optional<TensorView>& bias, const TensorView& y, Context& context);

// Rounds x to int8 by block_rounding, or by token_rounding if `per_token`.
Status matmul_int8(const TensorView& x, const PackedMatrix& weights, bool per_token,
                   const std::optional<TensorView>& bias, const TensorView& y, Context& context);

}  // namespace opkiln::quant::OPKILN_SIMD
