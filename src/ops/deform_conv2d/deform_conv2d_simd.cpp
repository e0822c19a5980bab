#include <algorithm>

#include "kernels/cpu/blocking.h"
#include "kernels/cpu/transpose.h"
#include "ops/deform_conv2d/sampler.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace deform {
namespace {

// A row of samples, with room for the unused lanes of its last strip.
constexpr int64_t kSampleStride = kDepth + kWidth;

// A task takes a block of pixels through all the outputs of a group, which come in panels.
class Forward {
 public:
  explicit Forward(const Sampler& conv)
      : conv_(conv),
        depth_(conv.taps * conv.group_channels),
        panels_(ceil_div(conv.group_outputs, kWidth)) {}

  Status run(Context& context) {
    const int64_t pitch = cpu::worker_pitch<float>(kBlock * (kSampleStride + panels_ * kWidth));
    float* memory = nullptr;
    OPKILN_TRY(context.scratch(memory, pitch * context.threads()));
    OPKILN_TRY(context.scratch(weights_, conv_.groups * panels_ * depth_ * kWidth));
    context.parallel_for(conv_.groups * panels_, [&](int64_t task, int /*worker*/) {
      visit_float(conv_.args.weight.dtype,
                  [&](auto zero) { pack<decltype(zero)>(task / panels_, task % panels_); });
    });
    const int64_t blocks = conv_.padded_pixels / kBlock;
    context.parallel_for(conv_.images * conv_.groups * blocks, [&](int64_t task, int worker) {
      convolve(task / blocks / conv_.groups, task / blocks % conv_.groups, task % blocks * kBlock,
               memory + worker * pitch);
    });
    return Status::success();
  }

 private:
  // As [tap][channel][output].
  float* weights(int64_t group, int64_t panel) const {
    return weights_ + (group * panels_ + panel) * depth_ * kWidth;
  }

  int64_t first_output(int64_t group, int64_t panel) const {
    return group * conv_.group_outputs + panel * kWidth;
  }

  int64_t outputs_in(int64_t panel) const {
    return std::min<int64_t>(conv_.group_outputs - panel * kWidth, kWidth);
  }

  template <class T>
  void pack(int64_t group, int64_t panel) const {
    const T* source = conv_.args.weight.as<T>() + first_output(group, panel) * depth_;
    const int64_t outputs = outputs_in(panel);
    for (int64_t channel = 0; channel < conv_.group_channels; ++channel) {
      for (int64_t tap = 0; tap < conv_.taps; ++tap, ++source) {
        float* line = weights(group, panel) + (tap * conv_.group_channels + channel) * kWidth;
        std::fill_n(line, kWidth, 0.0F);
        for (int64_t output = 0; output < outputs; ++output) line[output] = source[output * depth_];
      }
    }
  }

  void convolve(int64_t image, int64_t group, int64_t first_pixel, float* samples) const {
    float* sums = samples + kBlock * kSampleStride;
    const int64_t pixels = std::min<int64_t>(conv_.pixels - first_pixel, kBlock);
    start_sums(group, sums);
    int64_t done = 0;
    int64_t waiting = 0;
    const auto multiply_waiting = [&] {
      for (int64_t panel = 0; panel < panels_; ++panel) {
        multiply(samples, kSampleStride, pixels, weights(group, panel) + done * kWidth, waiting,
                 sums + panel * kBlock * kWidth);
      }
      done += waiting;
      waiting = 0;
    };
    const int64_t begin = conv_.strip_at(group * conv_.group_channels);
    const int64_t end = conv_.strip_at((group + 1) * conv_.group_channels);
    for (int64_t tap = 0; tap < conv_.taps; ++tap) {
      for (int64_t strip = begin; strip < end; ++strip) {
        if (waiting + conv_.strips[strip].count > kDepth) multiply_waiting();
        conv_.sample(image, strip, tap, first_pixel, round_up(pixels, kRows), samples + waiting,
                     kSampleStride);
        waiting += conv_.strips[strip].count;
      }
    }
    multiply_waiting();
    visit_float(conv_.args.output.dtype, [&](auto zero) {
      for (int64_t panel = 0; panel < panels_; ++panel) {
        const int64_t plane = image * conv_.outputs + first_output(group, panel);
        cpu::OPKILN_SIMD::copy_transposed(
            sums + panel * kBlock * kWidth, kWidth,
            conv_.args.output.as<decltype(zero)>() + plane * conv_.pixels + first_pixel,
            conv_.pixels, pixels, outputs_in(panel));
      }
    });
  }

  void start_sums(int64_t group, float* sums) const {
    const std::optional<TensorView>& bias = conv_.args.bias;
    for (int64_t panel = 0; panel < panels_; ++panel) {
      float line[kWidth] = {};
      for (int64_t output = 0; bias && output < outputs_in(panel); ++output) {
        line[output] = element<float>(*bias, first_output(group, panel) + output);
      }
      for (int pixel = 0; pixel < kBlock; ++pixel) sums = std::copy_n(line, kWidth, sums);
    }
  }

  const Sampler& conv_;
  int64_t depth_;
  int64_t panels_;
  float* weights_ = nullptr;
};

}  // namespace
}  // namespace deform

Status deform_conv2d(const DeformConvArgs& args, Context& context) {
  if (args.input.dtype == DType::kFloat64) return deform_conv2d_reference(args, context);
  deform::Sampler conv(args);
  OPKILN_TRY(conv.prepare(context));
  return deform::Forward(conv).run(context);
}

}  // namespace opkiln::ops::OPKILN_SIMD
