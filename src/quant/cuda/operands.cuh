// The activations and the results of a product, as its kernels see them.
#pragma once

#include <cstdint>

#include "kernels/cuda/features.cuh"
#include "kernels/cuda/mma.cuh"
#include "opkiln/packed_weight.h"
#include "quant/cuda/segments.cuh"

namespace opkiln::quant::gpu {

using namespace opkiln::cuda;

inline bool is_aligned(const void* data, uintptr_t bytes = 16) {
  return reinterpret_cast<uintptr_t>(data) % bytes == 0;
}

// [tokens, depth], aligned to 16 bytes. Zeros pad the depth to a multiple of 32.
struct Input {
  const void* data;
  DType dtype;
  int tokens;
  int depth;
  Segments segments = {};  // Only going forward, and not for matmul_decode.
};

// [tokens, columns], and what is left to do to each sum.
struct Output {
  void* data;
  DType dtype;
  int tokens;
  int columns;
  const void* bias = nullptr;
  DType bias_dtype = DType::kFloat32;
  const float* token_scales = nullptr;
  const int32_t* permutation = nullptr;  // Where each column goes.

  __device__ float bias_of(int column) const {
    return bias != nullptr && column < columns ? load_float(bias, bias_dtype, column) : 0;
  }

  __device__ float scale_of(int64_t token) const {
    return token_scales != nullptr ? token_scales[token] : 1;
  }

  // These ignore what lies past an edge.
  __device__ void store(int64_t token, int column, float value) const {
    if (column >= columns) return;
    const int place = permutation != nullptr ? permutation[column] : column;
    if (place >= 0 && place < columns) store_float(data, dtype, token * columns + place, value);
  }

  __device__ void finish(int64_t token, int column, float sum) const {
    if (token < tokens) store(token, column, fmaf(sum, scale_of(token), bias_of(column)));
  }

  __device__ void finish_four(int64_t token, int column, float4 sums) const {
    finish(token, column, sums.x);
    finish(token, column + 1, sums.y);
    finish(token, column + 2, sums.z);
    finish(token, column + 3, sums.w);
  }
};

}  // namespace opkiln::quant::gpu
