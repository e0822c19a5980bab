#include "ops/ms_deform_attn/ms_deform_attn.h"

#include <algorithm>
#include <cinttypes>

namespace opkiln::ops {
namespace {

template <class Real>
Status forward(const DeformAttnArgs& args, Context& context) {
  const int64_t depth = args.depth();
  Real* all_sums = nullptr;
  OPKILN_TRY(context.scratch(all_sums, depth * context.threads()));
  context.parallel_for(args.rows(), [&](int64_t row, int worker) {
    Real* sums = all_sums + worker * depth;
    std::fill_n(sums, depth, Real(0));
    const int64_t start = args.value_start(row);
    args.for_each_point<Real>(row, [&](int64_t point, int64_t first_pixel, const auto& at) {
      at.for_each_corner([&](const Corner<Real>& corner) {
        const int64_t first = start + (first_pixel + corner.pixel) * args.heads() * depth;
        const Real weight = element<Real>(args.weights, point) * corner.weight;
        for (int64_t d = 0; d < depth; ++d)
          sums[d] += weight * element<Real>(args.value, first + d);
      });
    });
    for (int64_t d = 0; d < depth; ++d) set_element(args.output, row * depth + d, sums[d]);
  });
  return Status::success();
}

template <class Real>
Status backward(const DeformAttnArgs& args, Context& context) {
  const int64_t depth = args.depth();
  Real* sums = nullptr;
  OPKILN_TRY(context.scratch(sums, args.value.numel()));
  std::fill_n(sums, args.value.numel(), Real(0));
  for (int64_t row = 0; row < args.rows(); ++row) {
    const int64_t start = args.value_start(row);
    args.for_each_point<Real>(row, [&](int64_t point, int64_t first_pixel, const auto& at) {
      Real sample = 0;
      Real slope_y = 0;
      Real slope_x = 0;
      at.for_each_corner([&](const Corner<Real>& corner) {
        const int64_t first = start + (first_pixel + corner.pixel) * args.heads() * depth;
        Real product = 0;
        for (int64_t d = 0; d < depth; ++d) {
          const Real gradient = element<Real>(args.output, row * depth + d);
          product += gradient * element<Real>(args.value, first + d);
          sums[first + d] += gradient * element<Real>(args.weights, point) * corner.weight;
        }
        sample += product * corner.weight;
        slope_y += product * corner.slope_y;
        slope_x += product * corner.slope_x;
      });
      args.set_point_gradients(point, at, sample, slope_y, slope_x);
    });
  }
  for (int64_t at = 0; at < args.value.numel(); ++at) set_element(args.grad_value, at, sums[at]);
  return Status::success();
}

Status check_sides(const int64_t* sides, int64_t count, int64_t expected) {
  int64_t pixels = 0;
  for (int64_t at = 0; at < count && pixels <= expected; ++at) {
    OPKILN_REQUIRE(sides[at] >= 0 && sides[at] <= kMaxBilinearSide,
                   "spatial_shapes must be from 0 to 2^20, got %" PRId64, sides[at]);
    if (at % 2 == 1) pixels += sides[at - 1] * sides[at];
  }
  OPKILN_REQUIRE(pixels == expected,
                 "spatial_shapes must add up to value's %" PRId64 " pixels, but they have %s",
                 expected, pixels < expected ? "fewer" : "more");
  return Status::success();
}

// On a GPU, the error would cost a synchronization.
Status check_levels(const DeformAttnArgs& args, Context& /*context*/) {
  const TensorView& shapes = args.spatial_shapes;
  if (shapes.device != Device::kCpu) return Status::success();
  return check_sides(shapes.as<int64_t>(), shapes.numel(), args.pixels());
}

Status check_level_shapes(const LevelShapesArgs& args, Context& /*context*/) {
  OPKILN_REQUIRE(args.sides.size == 2 * args.levels,
                 "spatial_shapes must have a height and a width for each level");
  return check_sides(args.sides.values, args.sides.size, args.value.size(1));
}

Status level_shapes(const LevelShapesArgs& args, Context& /*context*/) {
  std::copy(args.sides.begin(), args.sides.end(), args.spatial_shapes.as<int64_t>());
  return Status::success();
}

void declare_inputs(Op<DeformAttnArgs>& op) {
  op.input(&DeformAttnArgs::value, "value", "[B, S, M, D]", kReals,
           "The pixels of every level, row by row, each with M heads.");
  op.input(&DeformAttnArgs::spatial_shapes, "spatial_shapes", "[L, 2]", DType::kInt64,
           "Each level's height and width. Their products add up to S.")
      .constant();
  op.input(&DeformAttnArgs::locations, "sampling_locations", "[B, Q, M, L, P, 2]", kReals,
           "Points (x, y), where a level is from 0 to 1 and has zeros around it.");
  op.input(&DeformAttnArgs::weights, "attention_weights", "[B, Q, M, L, P]", kReals,
           "What each point weighs.");
  op.check(check_levels);
}

}  // namespace

Status check_fits_gpu(const DeformAttnArgs& args) {
  constexpr int64_t kMost = 1 << 30;
  OPKILN_REQUIRE(args.weights.numel() <= kMost && args.rows() <= kMost,
                 "on a GPU, attention_weights can have at most 2^30 elements");
  OPKILN_REQUIRE(args.value.rows() <= kMost && args.heads() * args.depth() <= kMost,
                 "on a GPU, value's B * S * M and M * D can each be at most 2^30");
  return Status::success();
}

Status ms_deform_attn_reference(const DeformAttnArgs& args, Context& context) {
  return (args.value.dtype == DType::kFloat64 ? forward<double> : forward<float>)(args, context);
}

Status ms_deform_attn_backward_reference(const DeformAttnArgs& args, Context& context) {
  return (args.value.dtype == DType::kFloat64 ? backward<double> : backward<float>)(args, context);
}

OPKILN_OP(ms_deform_attn, DeformAttnArgs) {
  op.doc("Multi-scale deformable attention: each head's weighted sum of bilinear samples.");
  declare_inputs(op);
  op.output(&DeformAttnArgs::output, "output", "[B, Q, M * D]", dtype_of("value"),
            "The heads of each query, side by side.");
  op.backward("_ms_deform_attn_backward");
  op.kernel(Device::kCpu, ms_deform_attn_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(ms_deform_attn));
}

OPKILN_OP(_ms_deform_attn_backward, DeformAttnArgs) {
  op.doc("The gradients of ms_deform_attn, with the same bits on every run.");
  declare_inputs(op);
  op.input(&DeformAttnArgs::output, "grad_output", "[B, Q, M * D]", dtype_of("value"),
           "The output's gradient.");
  op.output(&DeformAttnArgs::grad_value, "grad_value", "[B, S, M, D]", dtype_of("value"),
            "The pixels' gradient.");
  op.output(&DeformAttnArgs::grad_locations, "grad_sampling_locations", "[B, Q, M, L, P, 2]",
            dtype_of("sampling_locations"), "The points' gradient.");
  op.output(&DeformAttnArgs::grad_weights, "grad_attention_weights", "[B, Q, M, L, P]",
            dtype_of("attention_weights"), "The weights' gradient.");
  op.kernel(Device::kCpu, ms_deform_attn_backward_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(ms_deform_attn_backward));
}

OPKILN_OP(_level_shapes, LevelShapesArgs) {
  op.doc("Makes spatial_shapes beside value. Unlike a copy to a GPU, it doesn't wait for that.");
  op.input(&LevelShapesArgs::value, "value", "[B, S, M, D]", kReals, "What the levels must cover.")
      .any_strides()
      .constant();
  op.scalar(&LevelShapesArgs::sides, "sides", "Each level's height and width.");
  op.scalar(&LevelShapesArgs::levels, "levels", "How many there are.")
      .range(0, IntList::kCapacity / 2);
  op.output(&LevelShapesArgs::spatial_shapes, "spatial_shapes", "[levels, 2]", DType::kInt64,
            "The sides.");
  op.check(check_level_shapes);
  op.kernel(Device::kCpu, level_shapes);
}

}  // namespace opkiln::ops
