// What only the Metal kernels promise, or what the CPU's tests don't reach in them.
#include <gtest/gtest.h>

#include <cmath>
#include <string>
#include <vector>

#include "on_emulator.h"
#include "support/weights.h"

namespace opkiln::testing {
namespace {

TEST(Metal, ANonFiniteTokenSpoilsOnlyItself) {
  Random random(5);
  for (const std::string mode : {"float", "int8_per_token"}) {
    for (const double poison : {NAN, INFINITY, -INFINITY}) {
      for (const int64_t tokens : {3, 15}) {
        Arguments arguments = random_weight(random, 20, 70, between(random, 1, 8));
        Tensor x = Tensor::uniform(DType::kFloat32, {tokens, 70}, -1, 1, random);
        arguments.insert({{"x", x}, {"activations", mode}});
        const Tensor clean = run_on_metal("opkiln::linear", arguments).only();
        x.set(70 + between(random, 0, 69), poison);
        const Tensor y = run_on_metal("opkiln::linear", arguments).only();
        for (int64_t index = 0; index < y.view.numel(); ++index) {
          ASSERT_TRUE(index / 20 == 1 ? !std::isfinite(y.get(index))
                                      : y.get(index) == clean.get(index))
              << mode << " " << poison << " at " << index;
        }
      }
    }
  }
}

TEST(Metal, ABadIndexGivesZeros) {
  Arguments arguments = weight_of(Tensor::full(DType::kUInt8, {10, 2}, 9), 4, 32, 1);
  arguments.insert({{"indices", Tensor::of(DType::kInt64, {4}, {10, 9, -1, 0x1p40})},
                    {"dtype", DType::kFloat32}});
  EXPECT_EQ(run_on_metal("opkiln::embedding", arguments).only().values(),
            (std::vector<double>{0, 0, 1, 1, 0, 0, 0, 0}));
}

TEST(Metal, ABadExpertGivesZeros) {
  for (const int64_t tokens : {4, 20}) {
    Arguments arguments = weight_of(Tensor::full(DType::kUInt8, {32, 2}, 9), 4, 32, 1);
    Tensor experts = Tensor::full(DType::kInt64, {tokens, 1}, 1);
    experts.set(1, 2);
    experts.set(2, -1);
    arguments.insert({{"x", Tensor::full(DType::kFloat32, {tokens, 2}, 5)},
                      {"experts", experts},
                      {"expert_count", int64_t{2}},
                      {"bias", Tensor::full(DType::kFloat32, {2, 16}, 1)},
                      {"activations", std::string("float")}});
    const Tensor y = run_on_metal("opkiln::_expert_linear", arguments).only();
    for (int64_t at = 0; at < tokens * 16; ++at) {
      ASSERT_EQ(y.get(at), experts.get(at / 16) == 1 ? 11 : 0);
    }
  }
}

TEST(Metal, ARouterGivesRealExpertsForNan) {
  const Result result =
      run_on_metal("opkiln::_route", {{"x", Tensor::full(DType::kFloat32, {1, 4}, NAN)},
                                      {"weight", Tensor::full(DType::kFloat32, {40, 4}, 1)},
                                      {"top_k", int64_t{3}},
                                      {"scoring", std::string("softmax")}});
  EXPECT_EQ(result[0].values(), (std::vector<double>{0, 1, 2}));
  EXPECT_TRUE(std::isnan(result[1].get(0)));
}

TEST(Metal, ABadPermutationStaysInBounds) {
  for (const int64_t tokens : {1, 9}) {
    Arguments arguments = weight_of(Tensor::full(DType::kUInt8, {1, 3}, 9), 4, 32, 1);
    arguments.insert({{"permutation", Tensor::of(DType::kInt32, {3}, {3, 0, -2})},
                      {"x", Tensor::full(DType::kFloat32, {tokens, 3}, 5)},
                      {"activations", std::string("float")},
                      {"grad_y", Tensor::full(DType::kFloat32, {tokens, 1}, 7)},
                      {"indices", Tensor::full(DType::kInt32, {tokens}, 0)},
                      {"dtype", DType::kFloat32}});
    EXPECT_EQ(run_on_metal("opkiln::linear", arguments).only().get(0), 5);
    EXPECT_EQ(run_on_metal("opkiln::_linear_backward", arguments).only().get(0), 7);
    EXPECT_EQ(run_on_metal("opkiln::embedding", arguments).only().get(0), 1);
  }
}

TEST(Metal, ABadImageGivesZerosAndTakesNoGradient) {
  const Arguments arguments = {
      {"rois",
       Tensor::of(DType::kFloat32, {3, 5}, {1, 0, 0, 2, 2, -1, 0, 0, 2, 2, NAN, 0, 0, 2, 2})},
      {"input", Tensor::full(DType::kFloat32, {1, 1, 3, 3}, 1)},
      {"grad_output", Tensor::full(DType::kFloat32, {3, 1, 1, 1}, 1)},
      {"argmax", Tensor::full(DType::kInt32, {3, 1, 1, 1}, 0)},
      {"spatial_scale", 1.0},
      {"pooled_height", int64_t{1}},
      {"pooled_width", int64_t{1}},
      {"sampling_ratio", int64_t{2}},
      {"aligned", true},
      {"N", int64_t{1}},
      {"C", int64_t{1}},
      {"H", int64_t{3}},
      {"W", int64_t{3}}};
  for (const std::string op : {"roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"}) {
    EXPECT_EQ(run_on_metal("opkiln::" + op, arguments)[0].values(), std::vector<double>(3));
    EXPECT_EQ(run_on_metal("opkiln::_" + op + "_backward", arguments).only().values(),
              std::vector<double>(9));
  }
}

TEST(Metal, ALevelThatPassesTheValueIsEmpty) {
  const Arguments arguments = {
      {"value", Tensor::full(DType::kFloat32, {1, 3, 1, 1}, 2)},
      {"spatial_shapes", Tensor::of(DType::kInt64, {3, 2}, {1, 1, 3, 1, -1, -1})},
      {"sampling_locations", Tensor::full(DType::kFloat32, {1, 1, 1, 3, 1, 2}, 0.5)},
      {"attention_weights", Tensor::full(DType::kFloat32, {1, 1, 1, 3, 1}, 1)},
      {"grad_output", Tensor::full(DType::kFloat32, {1, 1, 1}, 5)}};
  EXPECT_EQ(run_on_metal("opkiln::ms_deform_attn", arguments).only().get(0), 2);
  EXPECT_EQ(run_on_metal("opkiln::_ms_deform_attn_backward", arguments)[0].values(),
            (std::vector<double>{5, 0, 0}));
}

// More RoIs than a SIMD group looks through at once, and maxima anywhere in or out of the plane.
TEST(Metal, ManyRoisMatchTheReference) {
  Random random(1);
  Tensor rois = Tensor::uniform(DType::kFloat32, {70, 5}, 0, 50, random);
  for (int64_t row = 0; row < 70; ++row) rois.set(5 * row, between(random, 0, 1));
  const Arguments arguments = {
      {"rois", rois},
      {"grad_output", Tensor::uniform(DType::kFloat32, {70, 2, 2, 2}, -1, 1, random)},
      {"argmax", Tensor::uniform(DType::kInt32, {70, 2, 2, 2}, -99, 2600, random)},
      {"spatial_scale", 1.0},
      {"pooled_height", int64_t{2}},
      {"pooled_width", int64_t{2}},
      {"sampling_ratio", int64_t{2}},
      {"aligned", true},
      {"N", int64_t{2}},
      {"C", int64_t{2}},
      {"H", int64_t{50}},
      {"W", int64_t{50}}};
  expect_metal_matches_reference("opkiln::_roi_align_backward", arguments, 1e-5);
  expect_metal_matches_reference("opkiln::_roi_pool_backward", arguments, 0);
}

TEST(Metal, RotaryAnglesMatchTheReference) {
  Random random(1);
  expect_metal_matches_reference(
      "opkiln::_rotary_angles",
      {{"tokens", Tensor::full(DType::kInt64, {9}, 0)},
       {"position", Tensor::full(DType::kInt64, {1}, 1000)},
       {"frequencies", Tensor::uniform(DType::kFloat32, {40}, 0, 1, random)},
       {"gain", 1.2}},
      1e-6);
}

TEST(Metal, TakenRunsMatchTheReference) {
  for (const Tensor& position : {Tensor::full(DType::kInt64, {1}, 9),
                                 Tensor::of(DType::kInt64, {3, 3}, {2, 7, 1, 5, 0, 0, 0, 30, 3})}) {
    expect_metal_matches_reference("opkiln::_take_runs",
                                   {{"tokens", Tensor::of(DType::kInt64, {4}, {5, 6, 7, 8})},
                                    {"position", position},
                                    {"rows", Tensor::of(DType::kInt64, {3}, {0, 1, 3})}},
                                   0);
  }
}

TEST(Metal, APositionPastTheCacheGivesZerosAndLeavesIt) {
  for (const double position : {15.0, -1.0, 0x1p62}) {
    const Result result = run_on_metal(
        "opkiln::_attention", {{"qkv", Tensor::full(DType::kFloat32, {2, 48}, 1)},
                               {"angles", Tensor::full(DType::kFloat32, {2, 2, 8}, 1)},
                               {"position", Tensor::full(DType::kInt64, {1}, position)},
                               {"key_cache", Tensor::full(DType::kFloat16, {1, 1, 16, 16}, 7)},
                               {"value_cache", Tensor::full(DType::kFloat16, {1, 16, 16}, 7)},
                               {"heads", int64_t{1}},
                               {"scale", 1.0},
                               {"eps", 0.0}});
    EXPECT_EQ(result[0].values(), std::vector<double>(32));
    EXPECT_EQ(result[1].values(), std::vector<double>(256, 7));
    EXPECT_EQ(result[2].values(), std::vector<double>(256, 7));
  }
}

// Only the second run is good, and the last token is in none.
TEST(Metal, ABadRunGivesZerosAndLeavesTheState) {
  const auto ones = [](const std::vector<int64_t>& shape) {
    return Tensor::full(DType::kFloat32, shape, 1);
  };
  const Tensor runs = Tensor::of(DType::kInt64, {4, 3}, {-1, 0, 1, 1, 0, 1, 2, 0, 1, 0, -1, 1});
  const Result results[] = {
      run_on_metal("opkiln::_causal_conv", {{"x", Tensor::full(DType::kFloat32, {5, 16}, 2)},
                                            {"position", runs},
                                            {"history", ones({2, 2, 16})},
                                            {"weight", ones({3, 16})},
                                            {"form", std::string("silu")}}),
      run_on_metal("opkiln::_gated_delta", {{"qkv", ones({5, 304})},
                                            {"gate", ones({5, 16})},
                                            {"beta_and_dt", ones({5, 2})},
                                            {"position", runs},
                                            {"state", ones({2, 1, 144, 16})},
                                            {"key_heads", int64_t{1}},
                                            {"decay_rates", ones({1})},
                                            {"dt_bias", ones({1})},
                                            {"norm", ones({16})},
                                            {"eps", 0.0}})};
  for (const Result& result : results) {
    ASSERT_EQ(result.error, "");
    for (int64_t at = 0; at < 80; ++at) ASSERT_EQ(result[0].get(at) != 0, at / 16 == 1);
    const int64_t size = result[1].view.numel();
    for (int64_t at = 0; at < size; ++at) ASSERT_EQ(result[1].get(at) == 1, at < size / 2);
  }
}

}  // namespace
}  // namespace opkiln::testing
