// Products with any weight that can decode a span of one of its rows. Sums are in float32.
//
// A Weight has `rows`, `columns` and span(row, column), where `column` is a multiple of kSpan. The
// part of a span past the last column only has to be finite, since it meets zeros.
#pragma once

#include "kernels/metal/tensors.metal.h"

// What the host's Product::launch binds, and the Product that it stands for.
#define OPKILN_PRODUCT_PARAMETERS                                                             \
  device const void *x, device const void *biases, device void *y, constant ulong &io_dtypes, \
      constant long &tokens, constant int2 &io_sizes
#define OPKILN_PRODUCT opkiln::make_product(x, biases, y, io_dtypes, tokens, io_sizes)

namespace opkiln {

struct Span {
  float4 fours[tiles::kSpan / 4];
};

struct Product {
  Floats x;
  Floats biases;
  WritableFloats y;
  long tokens;
  int inputs;
  int outputs;

  float4 four_inputs(long token, int input) const {
    return x.four(token * inputs + input, token < tokens ? inputs - input : 0);
  }

  Span span(long token, int input) const {
    return {{four_inputs(token, input), four_inputs(token, input + 4),
             four_inputs(token, input + 8), four_inputs(token, input + 12)}};
  }

  // Does nothing outside y.
  void finish(long token, int output, float sum) const {
    if (token >= tokens || output < 0 || output >= outputs) return;
    y.set(token * outputs + output, biases.exists() ? sum + biases[output] : sum);
  }
};

inline Product make_product(device const void* x, device const void* biases, device void* y,
                            ulong dtypes, long tokens, int2 sizes) {
  const Floats inputs = {x, dtype_at(dtypes, 0)};
  const WritableFloats outputs = {y, dtype_at(dtypes, 2)};
  return {inputs, {biases, dtype_at(dtypes, 1)}, outputs, tokens, sizes.x, sizes.y};
}

// y = x w^T for one token, from a weight stored row by row. A SIMD group takes four rows, which
// share its loads of x, and its lanes take neighbouring spans.
template <class Weight>
void multiply_vector(Product product, Weight weight, uint2 group, uint index) {
  const int lane = index % tiles::kLanes;
  const int first_row = group.y * tiles::kVectorRows + index / tiles::kLanes * 4;
  float4 sums = float4(0.0F);
  for (int column = lane * tiles::kSpan; column < weight.columns;
       column += tiles::kLanes * tiles::kSpan) {
    const Span x = product.span(group.x, column);
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      if (first_row + row >= weight.rows) continue;
      const Span w = weight.span(first_row + row, column);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[row] += dot(x.fours[i], w.fours[i]);
    }
  }
  sums = simd_sum(sums);
  if (lane < 4) product.finish(group.x, first_row + lane, sums[lane]);
}

// Rows are padded by four floats, so that a column's elements lie in different banks.
enum : int { kNarrowRow = tiles::kMatrixInputs + 4, kWideRow = tiles::kMatrixOutputs + 4 };

struct Panels {
  float4 x[tiles::kMatrixTokens * kNarrowRow / 4];
  float4 w[tiles::kMatrixOutputs * kNarrowRow / 4];  // At the end, the sums.
};

// Each thread loads eight inputs and decodes one span. The weight keeps its own orientation.
template <bool Backward, class Io, class Weight>
void fill_panels(threadgroup Panels& panels, Io product, Weight weight, long first_token,
                 int first_output, int first_input, int index) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = index / 4;
    const int four = index % 4 * 2 + i;
    panels.x[token * kNarrowRow / 4 + four] =
        product.four_inputs(first_token + token, first_input + 4 * four);
  }
  const int spans = (Backward ? tiles::kMatrixOutputs : tiles::kMatrixInputs) / tiles::kSpan;
  const int row = (Backward ? first_input : first_output) + index / spans;
  const int column = (Backward ? first_output : first_input) + index % spans * tiles::kSpan;
  Span w = {};
  if (row < weight.rows && column < weight.columns) w = weight.span(row, column);
  const int first = index / spans * (Backward ? kWideRow : kNarrowRow) / 4 + index % spans * 4;
#pragma unroll
  for (int i = 0; i < 4; ++i) panels.w[first + i] = w.fours[i];
}

// A tile of y = x w^T, or of y = x w if Backward, whose column k goes to weight.feature(k).
// Each SIMD group holds the sums of 32 tokens and 16 outputs, so six loads feed eight products.
// Io is a Product, or has the same members.
template <bool Backward, class Io, class Weight>
void multiply_matrix(threadgroup Panels& panels, Io product, Weight weight, uint2 group,
                     uint index) {
  const long first_token = static_cast<long>(group.x) * tiles::kMatrixTokens;
  const int first_output = group.y * tiles::kMatrixOutputs;
  const int own_outputs = index / tiles::kLanes * 16;
  threadgroup float* x = reinterpret_cast<threadgroup float*>(panels.x);
  threadgroup float* w = reinterpret_cast<threadgroup float*>(panels.w);
  simdgroup_float8x8 sums[4][2];
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i / 2][i % 2] = make_filled_simdgroup_matrix<float, 8, 8>(0.0F);

  for (int first_input = 0; first_input < product.inputs; first_input += tiles::kMatrixInputs) {
    fill_panels<Backward>(panels, product, weight, first_token, first_output, first_input, index);
    threadgroup_barrier(mem_flags::mem_threadgroup);
#pragma unroll
    for (int k = 0; k < tiles::kMatrixInputs; k += 8) {
      simdgroup_float8x8 weights[2];
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const int output = own_outputs + 8 * n;
        if (Backward) {
          simdgroup_load(weights[n], w + k * kWideRow + output, kWideRow);
        } else {
          simdgroup_load(weights[n], w + output * kNarrowRow + k, kNarrowRow, ulong2(0, 0), true);
        }
      }
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        if (first_token + 8 * m >= product.tokens) continue;
        simdgroup_float8x8 inputs;
        simdgroup_load(inputs, x + 8 * m * kNarrowRow + k, kNarrowRow);
        simdgroup_multiply_accumulate(sums[m][0], inputs, weights[0], sums[m][0]);
        simdgroup_multiply_accumulate(sums[m][1], inputs, weights[1], sums[m][1]);
      }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  // Through memory, because Metal doesn't say which lane holds which element.
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    simdgroup_store(sums[i / 2][i % 2], w + i / 2 * 8 * kWideRow + own_outputs + i % 2 * 8,
                    kWideRow);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const int output = first_output + index % tiles::kMatrixOutputs;
  if (output >= product.outputs) return;
  const int place = Backward ? weight.feature(output) : output;
  for (int token = index / tiles::kMatrixOutputs; token < tiles::kMatrixTokens;
       token += tiles::kMatrixThreads / tiles::kMatrixOutputs) {
    product.finish(first_token + token, place, w[token * kWideRow + output - first_output]);
  }
}

}  // namespace opkiln
