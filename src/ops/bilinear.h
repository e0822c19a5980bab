// Bilinear sampling of a plane that has zeros around it, for the deformable ops.
#pragma once

#include <cmath>
#include <cstdint>

#include "opkiln/tensor_view.h"
#include "ops/real.h"

namespace opkiln::ops {

// One of the pixels that a sample reads: its weight, and how that changes as the sample moves.
template <class Real>
struct Corner {
  int64_t pixel;
  Real weight;
  Real slope_y;
  Real slope_x;
};

// A point in pixels, where pixel (0, 0) has its centre at (0, 0).
template <class Real>
struct Bilinear {
  // A point at exactly -1 reads nothing, but has a slope. A NaN shows in the result.
  OPKILN_ALWAYS_INLINE Bilinear(Real y, Real x, int64_t height, int64_t width)
      : height(height),
        width(width),
        is_near(!(y < -1 || y >= Real(height) || x < -1 || x >= Real(width))),
        top(is_near && !std::isnan(y) ? static_cast<int64_t>(std::floor(y)) : 0),
        left(is_near && !std::isnan(x) ? static_cast<int64_t>(std::floor(x)) : 0),
        down(y - Real(top)),
        across(x - Real(left)) {}

  // Calls body(Corner) for those that are in the plane.
  template <class Body>
  OPKILN_ALWAYS_INLINE void for_each_corner(const Body& body) const {
    if (!is_near) return;
    for (int below = 0; below < 2; ++below) {
      if (top + below < 0 || top + below >= height) continue;
      const Real row = below == 0 ? 1 - down : down;
      for (int right = 0; right < 2; ++right) {
        if (left + right < 0 || left + right >= width) continue;
        const Real column = right == 0 ? 1 - across : across;
        body(Corner<Real>{(top + below) * width + left + right, row * column,
                          below == 0 ? -column : column, right == 0 ? -row : row});
      }
    }
  }

  int64_t height;
  int64_t width;
  bool is_near;  // Whether it may have a corner in the plane.
  int64_t top;
  int64_t left;
  Real down;  // From the top left corner.
  Real across;
};

// Element `index` of a contiguous tensor of one of kReals.
template <class Real>
OPKILN_ALWAYS_INLINE Real element(const TensorView& tensor, int64_t index) {
  return load_number<Real>(tensor.data, tensor.dtype, index);
}

template <class Real>
OPKILN_ALWAYS_INLINE void set_element(const TensorView& tensor, int64_t index, Real value) {
  if (tensor.dtype == DType::kFloat64) {
    tensor.as<double>()[index] = value;
  } else {
    store_float(tensor.data, tensor.dtype, index, static_cast<float>(value));
  }
}

}  // namespace opkiln::ops
