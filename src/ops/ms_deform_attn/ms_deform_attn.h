#pragma once

#include <cstdint>

#include "opkiln/op.h"
#include "ops/bilinear.h"
#include "ops/ms_deform_attn/level.h"

namespace opkiln::ops {

// The arguments of ms_deform_attn and of its backward op.
struct DeformAttnArgs {
  TensorView value;
  TensorView spatial_shapes;
  TensorView locations;
  TensorView weights;
  TensorView output;  // Or its gradient.
  TensorView grad_value;
  TensorView grad_locations;
  TensorView grad_weights;

  int64_t pixels() const { return value.size(1); }
  int64_t heads() const { return value.size(2); }
  int64_t depth() const { return value.size(3); }
  int64_t queries() const { return weights.size(1); }

  // A row is one head of one query: an index into [B, Q, M].
  int64_t rows() const { return weights.size(0) * queries() * heads(); }

  // The first element in `value` of a row's image and head.
  int64_t value_start(int64_t row) const {
    return (row / heads() / queries() * pixels() * heads() + row % heads()) * depth();
  }

  // Calls body(index into `weights`, its level's first pixel, Bilinear) for each point of a row.
  template <class Real, class Body>
  OPKILN_ALWAYS_INLINE void for_each_point(int64_t row, const Body& body) const {
    int64_t point = row * weights.size(3) * weights.size(4);
    int64_t first_pixel = 0;
    for (int64_t index = 0; index < weights.size(3); ++index) {
      const auto height = static_cast<int>(spatial_shapes.as<int64_t>()[2 * index]);
      const auto width = static_cast<int>(spatial_shapes.as<int64_t>()[2 * index + 1]);
      const Level level = {first_pixel, height, width};
      for (const int64_t end = point + weights.size(4); point < end; ++point) {
        body(point, first_pixel,
             Bilinear<Real>(level.point_at(element<Real>(locations, 2 * point),
                                           element<Real>(locations, 2 * point + 1))));
      }
      first_pixel = level.end();
    }
  }

  // Takes the products of the output's gradient with a point's sample and with its two slopes.
  template <class Real>
  void set_point_gradients(int64_t point, const Bilinear<Real>& at, Real sample, Real slope_y,
                           Real slope_x) const {
    const Real weight = element<Real>(weights, point);
    set_element(grad_weights, point, sample);
    set_element(grad_locations, 2 * point, weight * slope_x * Real(at.width));
    set_element(grad_locations, 2 * point + 1, weight * slope_y * Real(at.height));
  }
};

struct LevelShapesArgs {
  TensorView value;
  IntList sides;
  int64_t levels = 0;
  TensorView spatial_shapes;
};

// The GPUs' kernels count in 32 bits.
Status check_fits_gpu(const DeformAttnArgs& args);

Status ms_deform_attn_reference(const DeformAttnArgs& args, Context& context);
Status ms_deform_attn_backward_reference(const DeformAttnArgs& args, Context& context);

OPKILN_DECLARE_SIMD(Status ms_deform_attn(const DeformAttnArgs& args, Context& context))
OPKILN_DECLARE_SIMD(Status ms_deform_attn_backward(const DeformAttnArgs& args, Context& context))

}  // namespace opkiln::ops
