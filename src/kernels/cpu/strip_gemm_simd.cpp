#include "kernels/cpu/strip_gemm.h"

#include <algorithm>

namespace opkiln::cpu::OPKILN_SIMD::strip {
namespace {

using simd::F32;
using simd::kLanes;

void multiply_tile(const float* a, int64_t a_stride, const float* panel, int64_t depth,
                   float* sums) {
  F32 partial[kRows][kVectors] = {};
  for (int64_t d = 0; d < depth; ++d, panel += kWidth) {
    F32 line[kVectors];
    OPKILN_UNROLL
    for (int v = 0; v < kVectors; ++v) line[v] = simd::load(panel + v * kLanes);
    OPKILN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const F32 value = simd::splat(a[row * a_stride + d]);
      OPKILN_UNROLL
      for (int v = 0; v < kVectors; ++v)
        partial[row][v] = simd::fma(line[v], value, partial[row][v]);
    }
  }
  OPKILN_UNROLL
  for (int at = 0; at < kRows * kVectors; ++at, sums += kLanes) {
    simd::store(sums, simd::load(sums) + partial[at / kVectors][at % kVectors]);
  }
}

}  // namespace

void multiply(const float* a, int64_t a_stride, int64_t rows, const float* panel, int64_t depth,
              float* sums) {
  for (int64_t first = 0; first < depth; first += kDepth) {
    for (int64_t row = 0; row < rows; row += kRows) {
      multiply_tile(a + row * a_stride + first, a_stride, panel + first * kWidth,
                    std::min<int64_t>(depth - first, kDepth), sums + row * kWidth);
    }
  }
}

}  // namespace opkiln::cpu::OPKILN_SIMD::strip
