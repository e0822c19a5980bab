// y = x w^T + bias for low-bit weights. A few tokens multiply the packed tiles as they stream in;
// many share a panel that is unpacked once.
#pragma once

#include <optional>

#include "kernels/cpu/amx_kernel.h"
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

// With AMX: x, rounded by block_rounding or not, and the weights become bfloat16. Nothing is empty.
Status matmul_amx(const TensorView& x, const TileMatrix& weights, bool rounds_to_int8,
                  const std::optional<TensorView>& bias, const TensorView& y, Context& context,
                  const cpu::AmxKernel& kernel);

}  // namespace opkiln::quant::OPKILN_SIMD
