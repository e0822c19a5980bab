#include <algorithm>

#include "ops/deform_conv2d/deform_conv2d.h"

namespace opkiln::ops {
namespace {

// What one tap reads of one channel, for each pixel.
template <class Real>
void sample(const DeformConv& conv, int64_t image, int64_t channel, int64_t tap, Real* samples) {
  const int64_t plane = (image * conv.channels + channel) * conv.height * conv.width;
  const int64_t field = conv.field_of(image, channel, tap);
  conv.for_each_point<Real>(field, [&](int64_t pixel, const auto& at, Real mask) {
    Real sum = 0;
    at.for_each_corner([&](const Corner<Real>& corner) {
      sum += corner.weight * element<Real>(conv.args.input, plane + corner.pixel);
    });
    samples[pixel] = mask * sum;
  });
}

// Calls body(output, index into `weight`) for each output that a tap of a channel feeds.
template <class Body>
void for_each_output(const DeformConv& conv, int64_t channel, int64_t tap, const Body& body) {
  const int64_t first = channel / conv.group_channels * conv.group_outputs;
  for (int64_t output = first; output < first + conv.group_outputs; ++output) {
    body(output, (output * conv.group_channels + channel % conv.group_channels) * conv.taps + tap);
  }
}

template <class Real>
Status forward(const DeformConv& conv, Context& context) {
  const DeformConvArgs& args = conv.args;
  const int64_t results = conv.outputs * conv.pixels;
  const int64_t room = results + conv.pixels;
  Real* memory = nullptr;
  OPKILN_TRY(context.scratch(memory, room * std::min<int64_t>(context.threads(), conv.images)));
  context.parallel_for(conv.images, [&](int64_t image, int worker) {
    Real* sums = memory + worker * room;
    Real* samples = sums + results;
    for (int64_t output = 0; output < conv.outputs; ++output) {
      std::fill_n(sums + output * conv.pixels, conv.pixels,
                  args.bias ? element<Real>(*args.bias, output) : Real(0));
    }
    for (int64_t at = 0; at < conv.channels * conv.taps; ++at) {
      sample(conv, image, at / conv.taps, at % conv.taps, samples);
      for_each_output(conv, at / conv.taps, at % conv.taps, [&](int64_t output, int64_t index) {
        const Real weight = element<Real>(args.weight, index);
        for (int64_t pixel = 0; pixel < conv.pixels; ++pixel) {
          sums[output * conv.pixels + pixel] += weight * samples[pixel];
        }
      });
    }
    for (int64_t at = 0; at < results; ++at) {
      set_element(args.output, image * results + at, sums[at]);
    }
  });
  return Status::success();
}

// Adds a field's share to `grad_input`, and sets the gradients of its points.
template <class Real>
void spread_field(const DeformConv& conv, int64_t field, Real* grad_input) {
  const DeformConvArgs& args = conv.args;
  const int64_t image = field / conv.taps / conv.offset_groups;
  const int64_t first = field / conv.taps % conv.offset_groups * conv.offset_channels;
  conv.for_each_point<Real>(field, [&](int64_t pixel, const auto& at, Real mask) {
    Real sample = 0;
    Real slope_y = 0;
    Real slope_x = 0;
    for (int64_t channel = first; channel < first + conv.offset_channels; ++channel) {
      Real gradient = 0;
      for_each_output(conv, channel, field % conv.taps, [&](int64_t output, int64_t index) {
        gradient +=
            element<Real>(args.weight, index) *
            element<Real>(args.output, (image * conv.outputs + output) * conv.pixels + pixel);
      });
      const int64_t plane = (image * conv.channels + channel) * conv.height * conv.width;
      at.for_each_corner([&](const Corner<Real>& corner) {
        const Real product = gradient * element<Real>(args.input, plane + corner.pixel);
        sample += product * corner.weight;
        slope_y += product * corner.slope_y;
        slope_x += product * corner.slope_x;
        grad_input[plane + corner.pixel] += gradient * mask * corner.weight;
      });
    }
    conv.set_point_gradients(field, pixel, mask, sample, slope_y, slope_x);
  });
}

template <class Real>
Status backward(const DeformConv& conv, Context& context) {
  const TensorView& grad_input = conv.args.grad_input;
  Real* sums = nullptr;
  OPKILN_TRY(context.scratch(sums, grad_input.numel()));
  std::fill_n(sums, grad_input.numel(), Real(0));
  context.parallel_ranges(conv.fields(), conv.taps, [&](int64_t field, int64_t end) {
    for (; field < end; ++field) spread_field(conv, field, sums);
  });
  for (int64_t at = 0; at < grad_input.numel(); ++at) set_element(grad_input, at, sums[at]);
  return Status::success();
}

template <class Real>
Status weight_backward(const DeformConv& conv, Context& context) {
  const int64_t room = conv.images * conv.pixels;
  Real* memory = nullptr;
  OPKILN_TRY(context.scratch(memory, room * context.threads()));
  context.parallel_for(conv.channels * conv.taps, [&](int64_t at, int worker) {
    Real* samples = memory + worker * room;
    for (int64_t image = 0; image < conv.images; ++image) {
      sample(conv, image, at / conv.taps, at % conv.taps, samples + image * conv.pixels);
    }
    for_each_output(conv, at / conv.taps, at % conv.taps, [&](int64_t output, int64_t index) {
      double sum = 0;
      for (int64_t image = 0; image < conv.images; ++image) {
        const int64_t first = (image * conv.outputs + output) * conv.pixels;
        for (int64_t pixel = 0; pixel < conv.pixels; ++pixel) {
          sum +=
              samples[image * conv.pixels + pixel] * element<Real>(conv.args.output, first + pixel);
        }
      }
      set_element(conv.args.grad_weight, index, sum);
    });
  });
  return Status::success();
}

bool is_double(const DeformConvArgs& args) { return args.input.dtype == DType::kFloat64; }

}  // namespace

Status deform_conv2d_reference(const DeformConvArgs& args, Context& context) {
  return (is_double(args) ? forward<double> : forward<float>)(DeformConv(args), context);
}

Status deform_conv2d_backward_reference(const DeformConvArgs& args, Context& context) {
  return (is_double(args) ? backward<double> : backward<float>)(DeformConv(args), context);
}

Status deform_conv2d_weight_backward_reference(const DeformConvArgs& args, Context& context) {
  const auto kernel = is_double(args) ? weight_backward<double> : weight_backward<float>;
  return kernel(DeformConv(args), context);
}

}  // namespace opkiln::ops
