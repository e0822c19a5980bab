#pragma once

#include <cstdint>
#include <optional>

#include "opkiln/op.h"
#include "ops/bilinear.h"

namespace opkiln::ops {

// The arguments of deform_conv2d and of its two backward ops.
struct DeformConvArgs {
  TensorView input;
  TensorView offset;
  TensorView weight;
  IntList stride;
  IntList padding;
  IntList dilation;
  std::optional<TensorView> mask;
  std::optional<TensorView> bias;
  TensorView output;  // Or its gradient.
  TensorView grad_input;
  TensorView grad_offset;
  TensorView grad_mask;
  TensorView grad_weight;
};

// A tap is one place of the kernel, and a pixel one place of the output. A field is the points that
// one tap of one offset group of one image samples, one for each pixel.
struct DeformConv {
  explicit DeformConv(const DeformConvArgs& args)
      : args(args),
        images(args.input.size(0)),
        channels(args.input.size(1)),
        height(args.input.size(2)),
        width(args.input.size(3)),
        outputs(args.weight.size(0)),
        taps(args.weight.size(2) * args.weight.size(3)),
        pixels(args.offset.size(2) * args.offset.size(3)),
        group_channels(args.weight.size(1)),
        groups(channels / group_channels),
        group_outputs(outputs / groups),
        offset_groups(args.offset.size(1) / (2 * taps)),
        offset_channels(channels / offset_groups) {}

  int64_t fields() const { return images * offset_groups * taps; }

  int64_t field_of(int64_t image, int64_t channel, int64_t tap) const {
    return (image * offset_groups + channel / offset_channels) * taps + tap;
  }

  // Calls body(pixel, Bilinear, mask) for each point of a field.
  template <class Real, class Body>
  OPKILN_ALWAYS_INLINE void for_each_point(int64_t field, const Body& body) const {
    const int64_t top = field % taps / args.weight.size(3) * args.dilation[0] - args.padding[0];
    const int64_t left = field % args.weight.size(3) * args.dilation[1] - args.padding[1];
    int64_t pixel = 0;
    for (int64_t row = 0; row < args.offset.size(2); ++row) {
      for (int64_t column = 0; column < args.offset.size(3); ++column, ++pixel) {
        const int64_t at = 2 * field * pixels + pixel;
        const Real y = Real(top + row * args.stride[0]) + element<Real>(args.offset, at);
        const Real x =
            Real(left + column * args.stride[1]) + element<Real>(args.offset, at + pixels);
        body(
            pixel,
            Bilinear<Real>(bilinear_point(y, x, static_cast<int>(height), static_cast<int>(width))),
            args.mask ? element<Real>(*args.mask, field * pixels + pixel) : Real(1));
      }
    }
  }

  // Takes the gradient of a point's mask, and those of its offsets before the mask scales them.
  template <class Real>
  void set_point_gradients(int64_t field, int64_t pixel, Real mask, Real sample, Real slope_y,
                           Real slope_x) const {
    set_element(args.grad_mask, field * pixels + pixel, sample);
    set_element(args.grad_offset, 2 * field * pixels + pixel, mask * slope_y);
    set_element(args.grad_offset, (2 * field + 1) * pixels + pixel, mask * slope_x);
  }

  const DeformConvArgs& args;
  int64_t images;
  int64_t channels;
  int64_t height;
  int64_t width;
  int64_t outputs;
  int64_t taps;
  int64_t pixels;
  int64_t group_channels;
  int64_t groups;
  int64_t group_outputs;
  int64_t offset_groups;
  int64_t offset_channels;
};

Status deform_conv2d_reference(const DeformConvArgs& args, Context& context);
Status deform_conv2d_backward_reference(const DeformConvArgs& args, Context& context);
Status deform_conv2d_weight_backward_reference(const DeformConvArgs& args, Context& context);

OPKILN_DECLARE_SIMD(Status deform_conv2d(const DeformConvArgs& args, Context& context))
OPKILN_DECLARE_SIMD(Status deform_conv2d_backward(const DeformConvArgs& args, Context& context))
OPKILN_DECLARE_SIMD(Status deform_conv2d_weight_backward(const DeformConvArgs& args,
                                                         Context& context))

}  // namespace opkiln::ops
