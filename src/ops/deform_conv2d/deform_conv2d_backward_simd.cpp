// Each task owns a strip of channels, so every gradient is summed in one order, with no atomics.
#include <algorithm>

#include "kernels/cpu/blocking.h"
#include "kernels/cpu/float_rows.h"
#include "kernels/cpu/transpose.h"
#include "ops/deform_conv2d/sampler.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace deform {
namespace {

using cpu::OPKILN_SIMD::copy_transposed;
using simd::F32;
using simd::kLanes;

// An odd number of cache lines, so that rows don't compete for the same sets.
int64_t stride_for(int64_t floats) { return round_up(floats, 16) | 16; }

// Where `weight` has the first tap from a strip's first channel to an output of its group.
int64_t weight_index(const Sampler& conv, const Strip& strip, int64_t output) {
  const int64_t first_output = strip.first / conv.group_channels * conv.group_outputs;
  return ((first_output + output) * conv.group_channels + strip.first % conv.group_channels) *
         conv.taps;
}

// The gradients of the input, the offsets and the mask.
class Backward {
 public:
  explicit Backward(const Sampler& conv) : conv_(conv), stride_(stride_for(conv.outputs)) {}

  Status run(Context& context) {
    const int64_t tasks = conv_.images * conv_.strip_count;
    const int64_t pitch =
        cpu::worker_pitch<float>(conv_.plane_floats + conv_.taps * conv_.group_outputs * kWidth);
    float* memory = nullptr;
    OPKILN_TRY(context.scratch(memory, pitch * std::min<int64_t>(context.threads(), tasks)));
    OPKILN_TRY(context.scratch(gradients_, conv_.images * conv_.padded_pixels * stride_));
    OPKILN_TRY(context.scratch(shares_, tasks * conv_.taps * conv_.pixels));
    const int64_t blocks = conv_.padded_pixels / kBlock;
    context.parallel_for(conv_.images * blocks, [&](int64_t task, int /*worker*/) {
      transpose_gradients(task / blocks, task % blocks * kBlock);
    });
    context.parallel_for(tasks, [&](int64_t task, int worker) {
      spread_strip(task / conv_.strip_count, task % conv_.strip_count, memory + worker * pitch);
    });
    context.parallel_for(conv_.fields(), [&](int64_t field, int /*worker*/) { add_shares(field); });
    return Status::success();
  }

 private:
  // What one strip adds to the gradients of a point.
  struct Share {
    float sample;
    float slope_y;
    float slope_x;
  };

  float* gradients(int64_t image, int64_t pixel) const {
    return gradients_ + (image * conv_.padded_pixels + pixel) * stride_;
  }

  Share* shares(int64_t image, int64_t strip, int64_t tap) const {
    return shares_ + ((image * conv_.strip_count + strip) * conv_.taps + tap) * conv_.pixels;
  }

  void transpose_gradients(int64_t image, int64_t first) const {
    const int64_t pixels = std::min<int64_t>(conv_.pixels - first, kBlock);
    std::fill(gradients(image, first + pixels), gradients(image, first + kBlock), 0.0F);
    if (conv_.outputs == 0) return;
    visit_float(conv_.args.output.dtype, [&](auto zero) {
      const auto* planes = conv_.args.output.as<decltype(zero)>();
      copy_transposed(planes + image * conv_.outputs * conv_.pixels + first, conv_.pixels,
                      gradients(image, first), stride_, conv_.outputs, pixels);
    });
  }

  // As [tap][output][channel].
  void pack_weights(const Strip& strip, float* panels) const {
    std::fill_n(panels, conv_.taps * conv_.group_outputs * kWidth, 0.0F);
    for (int64_t output = 0; output < conv_.group_outputs; ++output) {
      int64_t index = weight_index(conv_, strip, output);
      for (int64_t channel = 0; channel < strip.count; ++channel) {
        for (int64_t tap = 0; tap < conv_.taps; ++tap) {
          panels[(tap * conv_.group_outputs + output) * kWidth + channel] =
              element<float>(conv_.args.weight, index++);
        }
      }
    }
  }

  void spread_strip(int64_t image, int64_t index, float* sums) const {
    const Strip& strip = conv_.strips[index];
    const int64_t outputs = conv_.group_outputs;
    float* panels = sums + conv_.plane_floats;
    std::fill_n(sums, conv_.plane_floats, 0.0F);
    pack_weights(strip, panels);
    for (int64_t first = 0; first < conv_.pixels; first += kBlock) {
      const int64_t pixels = std::min<int64_t>(conv_.pixels - first, kBlock);
      const float* rows = gradients(image, first) + strip.first / conv_.group_channels * outputs;
      for (int64_t tap = 0; tap < conv_.taps; ++tap) {
        alignas(64) float of_samples[kBlock * kWidth] = {};
        multiply(rows, stride_, pixels, panels + tap * outputs * kWidth, outputs, of_samples);
        const Point* points = conv_.points(conv_.field_of(image, strip.first, tap)) + first;
        Share* share = shares(image, index, tap) + first;
        const float* plane = conv_.plane(image, index);
        for (int64_t pixel = 0; pixel < pixels; ++pixel) {
          share[pixel] = spread(points[pixel], of_samples + pixel * kWidth, plane, sums);
        }
      }
    }
    const int64_t area = conv_.height * conv_.width;
    visit_float(conv_.args.grad_input.dtype, [&](auto zero) {
      auto* planes = conv_.args.grad_input.as<decltype(zero)>();
      for (int64_t row = 0; row < conv_.height; ++row) {
        copy_transposed(sums + conv_.row_start(row), kWidth,
                        planes + (image * conv_.channels + strip.first) * area + row * conv_.width,
                        area, conv_.width, strip.count);
      }
    });
  }

  // Adds a sample's gradient to the four corners of `sums`.
  OPKILN_ALWAYS_INLINE Share spread(const Point point, const float* gradient, const float* plane,
                                    float* sums) const {
    const int64_t first = int64_t{point.corner} * kWidth;
    const int64_t corners[4] = {first, first + kWidth, first + conv_.row_floats,
                                first + conv_.row_floats + kWidth};
    const F32 right = simd::splat(point.across);
    const F32 left = 1.0F - right;
    const F32 bottom = simd::splat(point.down);
    const F32 top = 1.0F - bottom;
    F32 products[4] = {};
    OPKILN_UNROLL
    for (int at = 0; at < kWidth; at += kLanes) {
      const F32 part = simd::load(gradient + at);
      const F32 rows[2] = {part * (top * point.mask), part * (bottom * point.mask)};
      OPKILN_UNROLL
      for (int i = 0; i < 4; ++i) {
        float* sum = sums + corners[i] + at;
        products[i] = simd::fma(part, simd::load(plane + corners[i] + at), products[i]);
        simd::store(sum, simd::fma(rows[i / 2], i % 2 == 0 ? left : right, simd::load(sum)));
      }
    }
    const F32 upper = simd::fma(products[0], left, products[1] * right);
    const F32 lower = simd::fma(products[2], left, products[3] * right);
    const F32 slope_x =
        simd::fma(products[1] - products[0], top, (products[3] - products[2]) * bottom);
    return {simd::reduce_sum(simd::fma(upper, top, lower * bottom)),
            simd::reduce_sum(lower - upper), simd::reduce_sum(slope_x)};
  }

  void add_shares(int64_t field) const {
    const int64_t image = field / conv_.taps / conv_.offset_groups;
    const int64_t channel = field / conv_.taps % conv_.offset_groups * conv_.offset_channels;
    const int64_t begin = conv_.strip_at(channel);
    const int64_t end = conv_.strip_at(channel + conv_.offset_channels);
    Share* totals = shares(image, begin, field % conv_.taps);
    for (int64_t strip = begin + 1; strip < end; ++strip) {
      const Share* more = shares(image, strip, field % conv_.taps);
      for (int64_t pixel = 0; pixel < conv_.pixels; ++pixel) {
        totals[pixel].sample += more[pixel].sample;
        totals[pixel].slope_y += more[pixel].slope_y;
        totals[pixel].slope_x += more[pixel].slope_x;
      }
    }
    for (int64_t pixel = 0; pixel < conv_.pixels; ++pixel) {
      const Share& total = totals[pixel];
      conv_.set_point_gradients(field, pixel, conv_.points(field)[pixel].mask, total.sample,
                                total.slope_y, total.slope_x);
    }
  }

  const Sampler& conv_;
  int64_t stride_;
  float* gradients_ = nullptr;  // The output's, as [image][pixel][output].
  Share* shares_ = nullptr;
};

// The weight's gradient. A task takes one row of the kernel, for one strip.
class WeightBackward {
 public:
  explicit WeightBackward(const Sampler& conv)
      : conv_(conv),
        spans_(ceil_div(conv.pixels, kDepth)),
        stride_(stride_for(std::min<int64_t>(conv.pixels, kDepth))),
        tap_floats_(round_up(conv.group_outputs, kRows) * kWidth) {}

  Status run(Context& context) {
    const int64_t rows = conv_.args.weight.size(2);
    const int64_t pitch = cpu::worker_pitch<float>(conv_.taps / rows * tap_floats_);
    float* memory = nullptr;
    OPKILN_TRY(context.scratch(memory, pitch * context.threads()));
    OPKILN_TRY(context.scratch(gradients_, conv_.images * spans_ * span_floats()));
    context.parallel_for(conv_.images * spans_,
                         [&](int64_t span, int /*worker*/) { copy_gradients(span); });
    context.parallel_for(conv_.strip_count * rows, [&](int64_t task, int worker) {
      sum_row(task / rows, task % rows, memory + worker * pitch);
    });
    return Status::success();
  }

 private:
  // With rows of zeros for the last tile of outputs.
  int64_t span_floats() const { return (conv_.outputs + kRows) * stride_; }

  int64_t pixels_in(int64_t span) const {
    return std::min<int64_t>(conv_.pixels - span % spans_ * kDepth, kDepth);
  }

  void copy_gradients(int64_t span) const {
    cpu::OPKILN_SIMD::FloatRows planes(conv_.args.output);
    planes.rows = conv_.images * conv_.outputs;
    planes.columns = conv_.pixels;
    float* row = gradients_ + span * span_floats();
    for (int64_t output = 0; output < conv_.outputs; ++output, row += stride_) {
      planes.load(span / spans_ * conv_.outputs + output, span % spans_ * kDepth, pixels_in(span),
                  row);
    }
    std::fill_n(row, kRows * stride_, 0.0F);
  }

  void sum_row(int64_t index, int64_t row, float* sums) const {
    const Strip& strip = conv_.strips[index];
    const int64_t columns = conv_.args.weight.size(3);
    const int64_t first_output = strip.first / conv_.group_channels * conv_.group_outputs;
    std::fill_n(sums, columns * tap_floats_, 0.0F);
    alignas(64) float panel[kDepth * kWidth];
    for (int64_t span = 0; span < conv_.images * spans_; ++span) {
      for (int64_t column = 0; column < columns; ++column) {
        conv_.sample(span / spans_, index, row * columns + column, span % spans_ * kDepth,
                     pixels_in(span), panel, kWidth);
        multiply(gradients_ + span * span_floats() + first_output * stride_, stride_,
                 conv_.group_outputs, panel, pixels_in(span), sums + column * tap_floats_);
      }
    }
    for (int64_t output = 0; output < conv_.group_outputs; ++output) {
      const int64_t first = weight_index(conv_, strip, output) + row * columns;
      for (int64_t channel = 0; channel < strip.count; ++channel) {
        for (int64_t column = 0; column < columns; ++column) {
          set_element(conv_.args.grad_weight, first + channel * conv_.taps + column,
                      sums[column * tap_floats_ + output * kWidth + channel]);
        }
      }
    }
  }

  const Sampler& conv_;
  int64_t spans_;  // Of kDepth pixels, in an image.
  int64_t stride_;
  int64_t tap_floats_;
  float* gradients_ = nullptr;  // The output's, as [image][span][output][pixel].
};

}  // namespace
}  // namespace deform

Status deform_conv2d_backward(const DeformConvArgs& args, Context& context) {
  if (args.input.dtype == DType::kFloat64) return deform_conv2d_backward_reference(args, context);
  deform::Sampler conv(args);
  OPKILN_TRY(conv.prepare(context));
  return deform::Backward(conv).run(context);
}

Status deform_conv2d_weight_backward(const DeformConvArgs& args, Context& context) {
  if (args.input.dtype == DType::kFloat64) {
    return deform_conv2d_weight_backward_reference(args, context);
  }
  deform::Sampler conv(args);
  OPKILN_TRY(conv.prepare(context));
  return deform::WeightBackward(conv).run(context);
}

}  // namespace opkiln::ops::OPKILN_SIMD
