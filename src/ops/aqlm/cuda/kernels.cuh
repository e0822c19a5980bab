// The kernels that aqlm.cu chooses from. No result is empty.
#pragma once

#include <cstdint>

#include "kernels/cuda/features.cuh"
#include "ops/aqlm/aqlm.h"

namespace opkiln::ops::aqlm {

using namespace opkiln::cuda;

__device__ inline void prefetch_line(const void* data) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(data));
}

// y = x w^T + bias, or y = x w for a gradient.
struct Product {
  AqlmWeight weight;
  const void* x;
  void* y;
  DType dtype;
  int tokens;
  const void* bias = nullptr;
  DType bias_dtype = DType::kFloat32;
  // When blocks share a sum, each writes its unscaled part here: [parts][tokens][rows].
  float* partials = nullptr;

  __device__ float bias_of(int row) const {
    return bias != nullptr ? load_float(bias, bias_dtype, row) : 0;
  }

  __device__ void prefetch_scale(int row) const {
    prefetch_line(static_cast<const char*>(weight.scales) + row * size_of(weight.scale_dtype));
  }

  __device__ void finish(int64_t token, int row, float unscaled) const {
    store_float(y, dtype, token * weight.rows + row,
                fmaf(unscaled, weight.scale(row), bias_of(row)));
  }

  __device__ float* partial(int part, int64_t token, int row) const {
    return partials + (int64_t{part} * tokens + token) * weight.rows + row;
  }
};

// Calls launch(product), which must write `parts` partial sums if there are several, and adds them.
Status add_partials(const Queue& queue, const Product& product, int parts);
template <class Body>
Status in_parts(const Queue& queue, Product product, int parts, const Body& launch) {
  if (parts == 1) return launch(product);
  const int64_t count = int64_t{parts} * product.tokens * product.weight.rows;
  OPKILN_TRY(queue.context.scratch(product.partials, count));
  OPKILN_TRY(launch(product));
  return add_partials(queue, product, parts);
}

// For what has_tuned_kernels() accepts. The first reads the weight again for each eight tokens,
// and the second needs Hopper.
Status decode(const Queue& queue, const Product& product);
Status prefill(const Queue& queue, const Product& product);

// For any dtypes. It reads the weight again for each token.
bool can_look_up(const Product& product, const Gpu& gpu);
Status look_up(const Queue& queue, const Product& product);

// For any scheme, dtypes and alignment.
Status general_forward(const Queue& queue, const Product& product);
Status general_backward(const Queue& queue, const Product& product);

}  // namespace opkiln::ops::aqlm
