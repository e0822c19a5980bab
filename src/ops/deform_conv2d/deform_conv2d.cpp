#include "ops/deform_conv2d/deform_conv2d.h"

#include <cinttypes>

namespace opkiln::ops {
namespace {

constexpr int64_t kMaxSide = kMaxBilinearSide;
// An int32 counts the pixels of a plane and its border.
constexpr int64_t kMaxPlane = 1 << 30;

Status check_channels(const DeformConvArgs& args) {
  const int64_t channels = args.input.size(1);
  const int64_t* weight = args.weight.sizes;
  OPKILN_REQUIRE(channels > 0 && weight[1] > 0 && channels % weight[1] == 0,
                 "input's channels must be a positive multiple of weight's %" PRId64
                 ", got %" PRId64,
                 weight[1], channels);
  OPKILN_REQUIRE(weight[0] % (channels / weight[1]) == 0,
                 "weight's %" PRId64 " outputs must divide into its %" PRId64 " groups", weight[0],
                 channels / weight[1]);
  const int64_t pair = 2 * weight[2] * weight[3];
  const int64_t planes = args.offset.size(1);
  OPKILN_REQUIRE(planes > 0 && planes % pair == 0 && channels % (planes / pair) == 0,
                 "offset's channels must be 2 * KH * KW = %" PRId64
                 " times a divisor of input's %" PRId64 ", got %" PRId64,
                 pair, channels, planes);
  return Status::success();
}

Status check_deform_conv(const DeformConvArgs& args, Context& /*context*/) {
  OPKILN_REQUIRE(args.stride.size == 2 && args.padding.size == 2 && args.dilation.size == 2,
                 "stride, padding and dilation must each have 2 values");
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t side = args.input.size(2 + axis);
    const int64_t taps = args.weight.size(2 + axis);
    OPKILN_REQUIRE(side <= kMaxSide && taps >= 1 && taps <= kMaxSide,
                   "input can have at most 2^20 pixels a side, and weight 1 to 2^20");
    const int64_t room = side + 2 * args.padding[axis] - args.dilation[axis] * (taps - 1) - 1;
    OPKILN_REQUIRE(room >= 0, "input, with its padding, is smaller than the dilated weight");
    OPKILN_REQUIRE(args.offset.size(2 + axis) == room / args.stride[axis] + 1,
                   "offset must have the output's %s, %" PRId64 ", got %" PRId64,
                   axis == 0 ? "height" : "width", room / args.stride[axis] + 1,
                   args.offset.size(2 + axis));
  }
  OPKILN_REQUIRE(args.input.size(2) * args.input.size(3) <= kMaxPlane,
                 "input can have at most 2^30 pixels a plane");
  return check_channels(args);
}

void declare_inputs(Op<DeformConvArgs>& op) {
  op.input(&DeformConvArgs::input, "input", "[N, C, H, W]", kReals, "The feature maps.");
  op.input(&DeformConvArgs::offset, "offset", "[N, F, OH, OW]", kReals,
           "How far each sample moves, as (y, x) for each offset group and place of the kernel.");
  op.input(&DeformConvArgs::weight, "weight", "[O, I, KH, KW]", dtype_of("input"),
           "The kernels, in C / I groups.");
  op.scalar(&DeformConvArgs::stride, "stride", "Down and across.").range(1, kMaxSide);
  op.scalar(&DeformConvArgs::padding, "padding", "Rows and columns of zeros.").range(0, kMaxSide);
  op.scalar(&DeformConvArgs::dilation, "dilation", "The kernel's spacing.").range(1, kMaxSide);
  op.input(&DeformConvArgs::mask, "mask", "[N, F / 2, OH, OW]", dtype_of("offset"),
           "A factor for each sample.");
  op.check(check_deform_conv);
}

void declare_backward(Op<DeformConvArgs>& op) {
  op.doc("Gradients of deform_conv2d, with the same bits on every run.");
  declare_inputs(op);
  op.input(&DeformConvArgs::output, "grad_output", "[N, O, OH, OW]", dtype_of("input"),
           "The output's gradient.");
}

}  // namespace

OPKILN_OP(deform_conv2d, DeformConvArgs) {
  op.doc("A convolution whose samples each move by an offset, and are read bilinearly.");
  declare_inputs(op);
  op.input(&DeformConvArgs::bias, "bias", "[O, 1, 1]", dtype_of("input"), "Added to each pixel.")
      .added_to("output");
  op.output(&DeformConvArgs::output, "output", "[N, O, OH, OW]", dtype_of("input"), "The result.");
  op.backward("_deform_conv2d_backward");
  op.backward("_deform_conv2d_weight_backward");
  op.kernel(Device::kCpu, deform_conv2d_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(deform_conv2d));
}

OPKILN_OP(_deform_conv2d_backward, DeformConvArgs) {
  declare_backward(op);
  op.output(&DeformConvArgs::grad_input, "grad_input", "[N, C, H, W]", dtype_of("input"),
            "The input's gradient.");
  op.output(&DeformConvArgs::grad_offset, "grad_offset", "[N, F, OH, OW]", dtype_of("offset"),
            "The offsets' gradient.");
  op.output(&DeformConvArgs::grad_mask, "grad_mask", "[N, F / 2, OH, OW]", dtype_of("offset"),
            "The mask's gradient.");
  op.kernel(Device::kCpu, deform_conv2d_backward_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(deform_conv2d_backward));
}

OPKILN_OP(_deform_conv2d_weight_backward, DeformConvArgs) {
  declare_backward(op);
  op.output(&DeformConvArgs::grad_weight, "grad_weight", "[O, I, KH, KW]", dtype_of("input"),
            "The weight's gradient.");
  op.kernel(Device::kCpu, deform_conv2d_weight_backward_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(deform_conv2d_weight_backward));
}

}  // namespace opkiln::ops
