// The ops that export's passes put in any module's graph.
#include <gtest/gtest.h>

#include <cmath>

#include "support/harness.h"
#include "support/weights.h"

namespace opkiln::testing {
namespace {

Arguments random_attention(Random& random, int64_t queries, int64_t keys, int64_t size) {
  const DType dtype = any_float(random);
  const int64_t batches = between(random, 1, 2);
  const int64_t key_heads = between(random, 1, 2);
  const int64_t heads = key_heads * between(random, 1, 2);
  const int64_t value_size = random() % 2 == 0 ? size : between(random, 1, 40);
  const bool by_tokens = random() % 2 == 0;
  Arguments arguments = {
      {"heads", heads},           {"key_heads", key_heads},       {"head_size", size},
      {"value_size", value_size}, {"scale", 2 / std::sqrt(size)}, {"causal", random() % 3 == 0},
      {"nan_if_masked", false}};
  const auto add = [&](const std::string& name, std::vector<int64_t> shape) {
    const int64_t start = between(random, 0, 3);
    shape.back() += start + between(random, 0, 2);
    arguments.emplace(name, Tensor::uniform(dtype, shape, -1, 1, random));
    arguments.emplace(name + "_start", start);
  };
  add("query", {batches, queries, heads * size});
  for (const auto& [name, width] : {std::pair{"key", size}, {"value", value_size}}) {
    add(name, by_tokens ? std::vector{batches, keys, key_heads * width}
                        : std::vector{batches, key_heads, keys, width});
  }
  if (random() % 3 == 0) return arguments;
  const auto or_one = [&](int64_t whole) { return random() % 2 == 0 ? whole : 1; };
  const DType kind = random() % 2 == 0 ? DType::kBool : any_float(random);
  Tensor mask(kind, {or_one(batches), or_one(heads), or_one(queries), keys});
  // The first keys are all hidden, as left padding is. At times that is every key.
  const int64_t padding = between(random, 0, keys);
  for (int64_t at = 0; at < mask.view.numel(); ++at) {
    const bool is_hidden = at % keys < padding || random() % 4 == 0;
    const double bias = is_hidden ? -INFINITY : static_cast<double>(between(random, -4, 4)) / 2;
    mask.set(at, kind == DType::kBool ? !is_hidden : bias);
  }
  arguments.emplace("mask", mask);
  return arguments;
}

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
