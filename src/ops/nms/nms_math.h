// The overlap of two boxes. See ops/scalar_math.h for the rules that let every device compile
// this.
#pragma once

#include "ops/scalar_math.h"

namespace opkiln {
namespace ops {

// Real may be a SIMD vector, which makes this several boxes.
template <class Real>
struct alignas(4 * sizeof(Real)) Box {
  Real x1;
  Real y1;
  Real x2;
  Real y2;
};

template <class Real>
OPKILN_HOST_DEVICE inline Real box_area(Box<Real> box) {
  return product(box.x2 - box.x1, box.y2 - box.y1);
}

template <class Real>
OPKILN_HOST_DEVICE inline Real intersection_area(Box<Real> a, Box<Real> b) {
  return product(larger(smaller(a.x2, b.x2) - larger(a.x1, b.x1), Real{}),
                 larger(smaller(a.y2, b.y2) - larger(a.y1, b.y1), Real{}));
}

// Rounded as by torchvision's CPU kernel, on every device. A NaN coordinate, or two empty boxes,
// give NaN, which exceeds no threshold.
template <class Real>
OPKILN_HOST_DEVICE inline Real intersection_over_union(Box<Real> a, Box<Real> b) {
  const Real shared = intersection_area(a, b);
  return shared / (box_area(a) + box_area(b) - shared);
}

// The order in which boxes are visited: NaN first, then falling scores, ties by lower index.
template <class Real>
OPKILN_HOST_DEVICE inline bool comes_before(Real score, int index, Real other, int other_index) {
  if (isnan(score) || isnan(other)) return isnan(score) && (!isnan(other) || index < other_index);
  return score > other || (score == other && index < other_index);
}

}  // namespace ops
}  // namespace opkiln
