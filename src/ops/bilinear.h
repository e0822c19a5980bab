// Bilinear sampling of a plane that has zeros around it, for the deformable ops.
#pragma once

#include <cstdint>

#include "opkiln/tensor_view.h"
#include "ops/bilinear_point.h"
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

template <class Real>
struct Bilinear : BilinearPoint<Real> {
  OPKILN_ALWAYS_INLINE explicit Bilinear(BilinearPoint<Real> point) : BilinearPoint<Real>(point) {}

  // Calls body(Corner) for those that are in the plane.
  template <class Body>
  OPKILN_ALWAYS_INLINE void for_each_corner(const Body& body) const {
    const auto visit = [&](int corner) __attribute__((always_inline)) {
      if (!this->has(corner)) return;
      body(Corner<Real>{this->pixel(corner), this->weight(corner), this->slope_y(corner),
                        this->slope_x(corner)});
    };
    visit(0);
    visit(1);
    visit(2);
    visit(3);
  }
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
