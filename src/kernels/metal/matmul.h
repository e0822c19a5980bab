// Launches the products of matmul.metal.h.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/metal/arguments.h"
#include "opkiln/metal.h"

namespace opkiln::metal {

// y = x w + bias
struct Product {
  // A matrix-vector kernel decodes the weight once for each token, and a matrix kernel pads them to
  // 32. Where one overtakes the other is an estimate.
  static constexpr int kMostVectors = 8;

  TensorView x;
  std::optional<TensorView> bias;
  TensorView y;
  int64_t inputs = x.size(-1);  // Kept apart, so that flat scratch can take the place of x.

  int64_t tokens() const { return y.rows(); }
  int64_t outputs() const { return y.size(-1); }
  bool has_few_tokens() const { return tokens() <= kMostVectors; }
  double work() const { return static_cast<double>(y.numel()) * static_cast<double>(inputs); }

  Grid vector_grid(int64_t simdgroups = tiles::kVectorSimdgroups) const {
    return {{tokens(), ceil_div(outputs(), tiles::kVectorRows)}, {simdgroups * tiles::kLanes}};
  }

  Grid matrix_grid() const {
    return {{ceil_div(tokens(), tiles::kMatrixTokens), ceil_div(outputs(), tiles::kMatrixOutputs)},
            {tiles::kMatrixThreads}};
  }

  // The function takes OPKILN_PRODUCT_PARAMETERS, then `weight`.
  template <class... Weight>
  Status launch(Context& context, const Shader& shader, const char* function, const Grid& grid,
                const Weight&... weight) const {
    if (y.numel() == 0) return Status::success();
    return metal::launch(
        context, shader, function, grid,
        {x, bias, y, dtypes_of(x, bias, y), tokens(), Int2(inputs, outputs()), weight...});
  }
};

}  // namespace opkiln::metal
