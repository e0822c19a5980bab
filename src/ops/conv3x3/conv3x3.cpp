#include "ops/conv3x3/conv3x3.h"

namespace opkiln::ops {
namespace {

constexpr int kPanel = Conv3x3Args::kPanel;

double sum_at(const Conv3x3Args& args, int64_t image, int64_t output, int64_t row, int64_t column) {
  const int64_t channels = args.x.size(1);
  const int64_t height = args.x.size(2);
  const int64_t width = args.x.size(3);
  double sum = args.bias.as<float>()[output];
  for (int tap = 0; tap < 9; ++tap) {
    const int64_t y = row + tap / 3 - 1;
    const int64_t x = column + tap % 3 - 1;
    if (y < 0 || y >= height || x < 0 || x >= width) continue;
    for (int64_t channel = 0; channel < channels; ++channel) {
      const int64_t line = (output / kPanel * channels + channel) * 9 + tap;
      const double weight = args.weight.as<float>()[line * kPanel + output % kPanel];
      sum += weight * args.x.as<float>()[((image * channels + channel) * height + y) * width + x];
    }
  }
  return sum;
}

Status conv3x3_reference(const Conv3x3Args& args, Context& context) {
  const int64_t outputs = args.y.size(1);
  const int64_t height = args.y.size(2);
  const int64_t width = args.y.size(3);
  context.parallel_for(args.y.rows(), [&](int64_t row, int /*worker*/) {
    const int64_t plane = row / height;
    for (int64_t column = 0; column < width; ++column) {
      const double sum = sum_at(args, plane / outputs, plane % outputs, row % height, column);
      args.y.as<float>()[row * width + column] = args.relu && sum < 0 ? 0 : static_cast<float>(sum);
    }
  });
  return Status::success();
}

}  // namespace

OPKILN_OP(_conv3x3, Conv3x3Args) {
  op.doc("A 3 x 3 convolution with a stride and a padding of 1.");
  op.input(&Conv3x3Args::x, "x", "[N, C, H, W]", DType::kFloat32, "The feature maps.");
  op.input(&Conv3x3Args::weight, "weight", "[ceil_div(O, 16), C, 9, 16]", DType::kFloat32,
           "The kernels, with 16 outputs side by side.");
  op.input(&Conv3x3Args::bias, "bias", "[O]", DType::kFloat32, "Added to each pixel.");
  op.scalar(&Conv3x3Args::relu, "relu", "Whether negative results become zeros.");
  op.output(&Conv3x3Args::y, "y", "[N, O, H, W]", DType::kFloat32, "The result.");
  op.kernel(Device::kCpu, conv3x3_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(conv3x3));
}

}  // namespace opkiln::ops
