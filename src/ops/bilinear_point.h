// The geometry of one bilinear sample of a plane that has zeros around it. See ops/scalar_math.h
// for the rules that let every device compile this.
#pragma once

#include "ops/scalar_math.h"

namespace opkiln {
namespace ops {

// A float counts rows and columns exactly.
enum : int { kMaxBilinearSide = 1 << 20 };

// The products of a gradient with a sample, and with how that changes as its point moves.
template <class Real>
struct SampleGradient {
  Real sample;
  Real slope_y;
  Real slope_x;
};

// Pixel (0, 0) has its centre at (0, 0). Corners are numbered row by row, from the top left.
template <class Real>
struct BilinearPoint {
  int height;
  int width;
  bool is_near;  // Whether it may have a corner in the plane.
  int top;
  int left;
  Real down;  // From the top left corner.
  Real across;

  OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE bool has(int corner) const {
    const int row = top + corner / 2;
    const int column = left + corner % 2;
    return is_near && row >= 0 && row < height && column >= 0 && column < width;
  }

  OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE long pixel(int corner) const {
    return static_cast<long>(top + corner / 2) * width + left + corner % 2;
  }

  OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE Real row_weight(int corner) const {
    return corner / 2 == 0 ? 1 - down : down;
  }

  OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE Real column_weight(int corner) const {
    return corner % 2 == 0 ? 1 - across : across;
  }

  OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE Real weight(int corner) const {
    return row_weight(corner) * column_weight(corner);
  }

  OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE Real slope_y(int corner) const {
    return corner / 2 == 0 ? -column_weight(corner) : column_weight(corner);
  }

  OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE Real slope_x(int corner) const {
    return corner % 2 == 0 ? -row_weight(corner) : row_weight(corner);
  }

  // Adds the share of a corner, whose pixel has `product` with the gradient.
  OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE SampleGradient<Real> add_corner(SampleGradient<Real> sums,
                                                                          int corner,
                                                                          Real product) const {
    if (!has(corner)) return sums;
    return {sums.sample + product * weight(corner), sums.slope_y + product * slope_y(corner),
            sums.slope_x + product * slope_x(corner)};
  }

  // A backward pass that gathers files each point under its cell: the first of its corners that is
  // in the plane, or -1.
  OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE long cell() const {
    const int corner = (top < 0 ? 2 : 0) + (left < 0 ? 1 : 0);
    return has(corner) ? pixel(corner) : -1;
  }

  // What the point gives to the pixel that is corner `place` from its cell.
  OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE Real share(int place, Real factor) const {
    const int below = place / 2 + (top < 0 ? 1 : 0);
    const int right = place % 2 + (left < 0 ? 1 : 0);
    const int corner = 2 * below + right;
    return below < 2 && right < 2 && has(corner) ? factor * weight(corner) : Real(0);
  }
};

// A point at exactly -1 reads nothing, but has a slope. A NaN shows in the result.
template <class Real>
OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE BilinearPoint<Real> bilinear_point(Real y, Real x,
                                                                           int height, int width) {
  const bool is_near = !(y < -1 || y >= Real(height) || x < -1 || x >= Real(width));
  const int top = is_near && !isnan(y) ? static_cast<int>(floor(y)) : 0;
  const int left = is_near && !isnan(x) ? static_cast<int>(floor(x)) : 0;
  return {height, width, is_near, top, left, y - Real(top), x - Real(left)};
}

}  // namespace ops
}  // namespace opkiln
