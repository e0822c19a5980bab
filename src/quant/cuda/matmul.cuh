// Products with a packed weight on the GPU.
#pragma once

#include <optional>

#include "quant/activations.h"
#include "quant/cuda/operands.cuh"

namespace opkiln::quant::gpu {

// y = x w^T + bias.
Status matmul(Context& context, const TensorView& x, PackedWeight weight,
              const std::optional<TensorView>& bias, Activations activations, const TensorView& y);

// grad_x = grad_y w.
Status matmul_backward(Context& context, const TensorView& grad_y, PackedWeight weight,
                       const TensorView& grad_x);

// The steps of matmul, for an op that has more of its own between them.

// Puts x in the form that the kernels need. Given `token_scales`, it rounds each token to int8.
Status prepare_input(const Queue& queue, const TensorView& x, const PackedWeight& weight,
                     float* token_scales, Input& input);
// Copies those of the weight's arrays that are not aligned.
Status align_weight(Context& context, PackedWeight& weight);
// For an input with segments. No size is zero.
Status multiply_segments(const Queue& queue, const PackedWeight& weight, const Input& x,
                         const Output& y);

// For a tensor that is written through a permutation, which may be damaged and leave gaps.
Status clear(Context& context, const TensorView& tensor);

}  // namespace opkiln::quant::gpu
