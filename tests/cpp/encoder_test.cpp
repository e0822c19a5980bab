// The ops that export's passes put in any module's graph.
#include <gtest/gtest.h>

#include <cmath>

#include "support/attention.h"
#include "support/harness.h"
#include "support/weights.h"

namespace opkiln::testing {
namespace {

TEST(Sdpa, MatchesTheReference) {
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const int64_t queries = seed % 2 == 0 ? between(random, 0, 6) : between(random, 7, 60);
    const int64_t size = seed % 2 == 0 ? pick(random, {3, 16, 70, 130}) : between(random, 1, 20);
    expect_kernels_match_reference(
        "opkiln::_sdpa", random_attention(random, queries, between(random, 0, 40), size), 3e-6);
  }
}

TEST(Sdpa, SeveralSpansAndTasksMatchTheReference) {
  for (int seed = 0; seed < 6; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const bool is_causal = seed % 2 == 0;
    Arguments arguments = random_attention(random, is_causal ? 200 : 9, is_causal ? 150 : 290, 2);
    arguments.at("causal") = is_causal;
    expect_kernels_match_reference("opkiln::_sdpa", arguments, 3e-6);
  }
}

TEST(Sdpa, RoundsNoMoreThanToBFloat16) {
  for (int seed = 0; seed < 4; ++seed) {
    Random random(seed);
    Arguments arguments = random_attention(random, 70, 140, 8);
    arguments["may_round"] = true;
    expect_kernels_match_reference("opkiln::_sdpa", arguments, 6e-3);
  }
}

TEST(Sdpa, RefusesHeadsThatItsTensorsDoNotHold) {
  Random random(1);
  const Arguments valid = random_attention(random, 4, 5, 8);
  const auto error_with = [&](const char* name, const Value& value) {
    Arguments arguments = valid;
    arguments.insert_or_assign(name, value);
    return run("opkiln::_sdpa", arguments).error;
  };
  EXPECT_CONTAINS(error_with("query_start", int64_t{9}), "query must have at least");
  EXPECT_CONTAINS(error_with("key_start", int64_t{9}), "key must have at least");
  EXPECT_CONTAINS(error_with("value_start", int64_t{9}), "value must have at least");
  EXPECT_CONTAINS(error_with("key_heads", int64_t{3}), "multiple of key_heads");
  EXPECT_CONTAINS(
      error_with("query", Tensor(std::get<Tensor>(valid.at("key")).view.dtype, {3, 4, 99})),
      "with the B of query");
  EXPECT_CONTAINS(error_with("mask", Tensor(DType::kBool, {1, 1, 3, 5})), "dimension 2 of mask");
}

TEST(LayerNorm, MatchesTheReference) {
  for (int seed = 0; seed < 32; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const std::vector<int64_t> shape = {between(random, 0, 70), between(random, 0, 400)};
    const DType dtype = any_float(random);
    Arguments arguments = {{"x", Tensor::uniform(dtype, shape, -3, 9, random)}, {"eps", 1e-2}};
    if ((seed & 1) != 0)
      arguments.emplace("residual", Tensor::uniform(dtype, shape, -9, 9, random));
    if ((seed & 2) != 0)
      arguments.emplace("weight", Tensor::uniform(dtype, {shape[1]}, -2, 2, random));
    if ((seed & 4) != 0)
      arguments.emplace("bias", Tensor::uniform(dtype, {shape[1]}, -2, 2, random));
    expect_kernels_match_reference("opkiln::_layer_norm", arguments, 3e-6);
  }
}

TEST(LinearActivation, MatchesTheReference) {
  Random random(0);
  for (const std::string function : {"relu", "gelu", "gelu_tanh", "quick_gelu", "silu"}) {
    for (const int64_t tokens : {0, 1, 230}) {
      SCOPED_TRACE(function);
      Arguments arguments = random_weight(random, 75, 32, 4);
      arguments.insert({{"x", Tensor::uniform(DType::kFloat32, {tokens, 32}, -2, 2, random)},
                        {"activations", std::string("float")},
                        {"function", function}});
      expect_kernels_match_reference("opkiln::_linear_activation", arguments, 6e-5);
    }
  }
}

}  // namespace
}  // namespace opkiln::testing
