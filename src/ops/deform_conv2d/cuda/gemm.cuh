// Dense products on tensor cores. float32 is split into parts, and so keeps its accuracy.
#pragma once

#include <cstdint>

#include "kernels/cuda/features.cuh"

namespace opkiln::ops::deform {

// A matrix for each group. Its rows are contiguous, and start at multiples of 16 bytes.
struct Operand {
  const void* data;
  int rows;
  int64_t row_stride;
  int64_t group_stride;
};

// Each row of `a` times each row of `b`. `depth` fills whole packets of 16 bytes.
struct Product {
  DType dtype;
  int groups;
  int depth;
  Operand a;
  Operand b;
};

// Where the sums go: a row for each of a's, cut into runs of neighbouring columns.
struct Results {
  void* data;
  DType dtype;
  int64_t group_stride;
  int64_t row_stride;
  int run = INT32_MAX;
  int64_t run_stride = 0;
  const void* bias = nullptr;     // In `dtype`, for each row of each group.
  const void* earlier = nullptr;  // Sums to add, in float or double, laid out as `data`.
};

// The products of one call of an op, which share their scratch.
class Gemm {
 public:
  explicit Gemm(const cuda::Queue& queue) : queue_(queue) {}

  Status multiply(const Product& product, const Results& results);

 private:
  const cuda::Queue& queue_;
  float* parts_ = nullptr;
};

}  // namespace opkiln::ops::deform
