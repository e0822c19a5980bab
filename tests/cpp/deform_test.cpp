#include <gtest/gtest.h>

#include <cmath>

#include "support/harness.h"

namespace opkiln::testing {
namespace {

using Sizes = std::vector<int64_t>;

// Some are whole, so that they fall on a border exactly, and a few are far away.
Tensor random_places(Random& random, const Sizes& shape, double low, double high) {
  Tensor places = Tensor::uniform(DType::kFloat32, shape, low, high, random);
  for (int64_t at = 0; at < places.view.numel(); at += between(random, 1, 9)) {
    places.set(at, pick<double>(random, {0, 0, -1, 1, 1e9, -3e38, INFINITY}));
  }
  return places;
}

TEST(DeformConv2d, MatchesTheReferenceBothWays) {
  Random random(1);
  for (int trial = 0; trial < 8; ++trial) {
    // The first has more channels and pixels than a panel is deep.
    const bool is_large = trial == 0;
    const int64_t groups = is_large ? 1 : between(random, 1, 3);
    const int64_t offset_groups = between(random, 1, 2);
    const int64_t channels = is_large ? 262 : 6 * between(random, 1, 7);
    const int64_t outputs = is_large ? 2 : groups * pick(random, {1, 7, 35});
    const int64_t images = is_large ? 1 : 2;
    const int64_t rows = is_large ? 17 : between(random, 1, 7);
    const int64_t columns = is_large ? 16 : between(random, 2, 9);
    const int64_t taps = is_large ? 1 : 3;
    const DType dtype = any_float(random);
    const auto values = [&](const Sizes& shape) {
      return Tensor::uniform(dtype, shape, -1, 1, random);
    };
    const Sizes mask = {images, offset_groups * taps, rows, columns};
    const Arguments arguments = {
        {"input", values({images, channels, 2 * rows - 1, columns + taps - 3})},
        {"offset", random_places(random, {images, 2 * mask[1], rows, columns}, -3, 3)},
        {"weight", values({outputs, channels / groups, 1, taps})},
        {"stride", Sizes{2, 1}},
        {"padding", Sizes{0, 1}},
        {"dilation", Sizes{1, 1}},
        {"mask", Tensor::uniform(DType::kFloat32, mask, 0, 1, random)},
        {"bias", values({outputs, 1, 1})},
        {"grad_output", values({images, outputs, rows, columns})}};
    for (const char* name : {"opkiln::deform_conv2d", "opkiln::_deform_conv2d_backward",
                             "opkiln::_deform_conv2d_weight_backward"}) {
      expect_kernels_match_reference(name, arguments, 1e-4);
    }
  }
}

TEST(MsDeformAttn, MatchesTheReferenceBothWays) {
  Random random(2);
  for (const int64_t depth : {1, 8, 32, 53}) {
    const DType dtype = any_float(random);
    const int64_t queries = depth == 8 ? 70 : 5;
    const Arguments arguments = {
        {"value", Tensor::uniform(dtype, {2, 23, 2, depth}, -1, 1, random)},
        {"spatial_shapes", Tensor::of(DType::kInt64, {3, 2}, {4, 5, 0, 2, 3, 1})},
        {"sampling_locations", random_places(random, {2, queries, 2, 3, 2, 2}, -0.3, 1.3)},
        {"attention_weights", Tensor::uniform(dtype, {2, queries, 2, 3, 2}, 0, 1, random)},
        {"grad_output", Tensor::uniform(dtype, {2, queries, 2 * depth}, -1, 1, random)}};
    expect_kernels_match_reference("opkiln::ms_deform_attn", arguments, 1e-5);
    expect_kernels_match_reference("opkiln::_ms_deform_attn_backward", arguments, 1e-4);
  }
}

}  // namespace
}  // namespace opkiln::testing
