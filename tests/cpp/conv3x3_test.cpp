#include <gtest/gtest.h>

#include "support/harness.h"

namespace opkiln::testing {
namespace {

TEST(Conv3x3, MatchesTheReference) {
  Random random(1);
  // N, C, H, W and O: several spans of channels, runs of tiles and blocks, each with a remainder.
  const int64_t cases[][5] = {{1, 1, 1, 1, 1},    {2, 67, 5, 7, 35}, {1, 17, 3, 101, 16},
                              {11, 3, 14, 14, 9}, {1, 0, 4, 4, 3},   {0, 4, 4, 4, 4}};
  for (const auto& [images, channels, height, width, outputs] : cases) {
    const auto values = [&](const std::vector<int64_t>& shape) {
      return Tensor::uniform(DType::kFloat32, shape, -1, 1, random);
    };
    expect_kernels_match_reference("opkiln::_conv3x3",
                                   {{"x", values({images, channels, height, width})},
                                    {"weight", values({ceil_div(outputs, 16), channels, 9, 16})},
                                    {"bias", values({outputs})},
                                    {"relu", outputs % 2 == 0}},
                                   1e-4);
  }
}

}  // namespace
}  // namespace opkiln::testing
