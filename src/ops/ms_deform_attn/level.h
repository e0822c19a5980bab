// One level of `value`. See ops/scalar_math.h for the rules that let every device compile this.
#pragma once

#include "ops/bilinear_point.h"

namespace opkiln {
namespace ops {

struct Level {
  long first_pixel;
  int height;
  int width;

  OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE long end() const {
    return first_pixel + static_cast<long>(height) * width;
  }

  // The level after this one, in a value of `pixels`. One that doesn't fit there is empty, since a
  // GPU can't report it.
  OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE Level next(long rows, long columns, long pixels) const {
    const bool fits = rows >= 0 && rows <= kMaxBilinearSide && columns >= 0 &&
                      columns <= kMaxBilinearSide && rows * columns <= pixels - end();
    return {end(), fits ? static_cast<int>(rows) : 0, fits ? static_cast<int>(columns) : 0};
  }

  // Takes a sampling location.
  template <class Real>
  OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE BilinearPoint<Real> point_at(Real x, Real y) const {
    return bilinear_point(product(y, Real(height)) - Real(0.5F),
                          product(x, Real(width)) - Real(0.5F), height, width);
  }
};

}  // namespace ops
}  // namespace opkiln
