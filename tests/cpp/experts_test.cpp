#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "support/harness.h"
#include "support/weights.h"

namespace opkiln::testing {
namespace {

Tensor rows_of(const Tensor& tensor, int64_t first, int64_t count) {
  std::vector<int64_t> shape = tensor.shape();
  const int64_t width = tensor.view.numel() / shape[0];
  const std::vector<double> values = tensor.values();
  shape[0] = count;
  return Tensor::of(tensor.view.dtype, shape,
                    {values.begin() + first * width, values.begin() + (first + count) * width});
}

Tensor random_experts(Random& random, int64_t tokens, int64_t top_k, int64_t count) {
  Tensor experts(DType::kInt64, {tokens, top_k});
  for (int64_t at = 0; at < tokens * top_k; ++at) {
    experts.set(at, static_cast<double>(between(random, 0, count - 1)));
  }
  return experts;
}

TEST(Route, MatchesTheReferenceWhateverTheBatch) {
  for (int seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const int64_t tokens = pick(random, {0, 1, 2, 4, 5, 19});
    const int64_t count = between(random, 1, seed % 3 == 0 ? 300 : 9);
    const int64_t width = between(random, 1, 600);
    const Tensor x = Tensor::uniform(any_float(random), {tokens, width}, -1, 1, random);
    Arguments arguments = {
        {"x", x},
        {"weight", Tensor::uniform(any_float(random), {count, width}, -0.3, 0.3, random)},
        {"top_k", between(random, 1, std::min<int64_t>(count, 8))},
        {"scoring", pick<std::string>(random, {"softmax", "softmax_of_chosen", "sigmoid"})}};
    if (seed % 2 == 0) {
      arguments.emplace("bias", Tensor::uniform(any_float(random), {count}, -1, 1, random));
    }
    if (seed % 3 == 0) {
      arguments.emplace("expert_scales", Tensor::uniform(DType::kFloat32, {count}, 0, 1, random));
    }
    expect_kernels_match_reference("opkiln::_route", arguments, 3e-6);
    if (tokens == 0) continue;
    Arguments alone = arguments;
    alone["x"] = rows_of(x, 0, 1);
    for (const Isa isa : available_isas()) {
      EXPECT_TRUE(run("opkiln::_route", alone, isa)[1].same_bits(
          rows_of(run("opkiln::_route", arguments, isa)[1], 0, 1)));
    }
  }
}

TEST(Route, GivesRealExpertsForNanAndTheFirstOfEquals) {
  for (const double value : {1.0, std::nan("")}) {
    const Result result =
        run("opkiln::_route", {{"x", Tensor::full(DType::kFloat32, {1, 4}, value)},
                               {"weight", Tensor::full(DType::kFloat32, {5, 4}, 1)},
                               {"top_k", int64_t{3}},
                               {"scoring", std::string("softmax")}});
    EXPECT_EQ(result[0].values(), (std::vector<double>{0, 1, 2}));
    EXPECT_EQ(std::isnan(result[1].get(0)), std::isnan(value));
  }
}

// The plain product with all of the tall weight has every expert's result.
TEST(ExpertLinear, TheReferenceGivesEachPairItsRowsOfTheWholeProduct) {
  for (int seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const int64_t tokens = seed == 0 ? 300 : pick(random, {0, 1, 1, 2, 7, 30});
    const int64_t top_k = between(random, 1, 3);
    const int64_t count = seed == 0 ? 1 : between(random, 1, 5);
    const int64_t rows = 16 * between(random, 1, seed == 0 ? 1 : 11);
    const int64_t columns = between(random, 1, tokens > 2 ? 200 : 1200);
    const bool has_own_rows = seed % 2 == 1;
    Arguments arguments = random_weight(random, count * rows, columns, between(random, 1, 8));
    arguments["activations"] = pick<std::string>(random, {"float", "int8", "int8_per_token"});
    arguments["x"] = Tensor::uniform(DType::kFloat32,
                                     has_own_rows ? std::vector<int64_t>{tokens, top_k, columns}
                                                  : std::vector<int64_t>{tokens, columns},
                                     -1, 1, random);
    const Tensor bias = Tensor::uniform(any_float(random), {count * rows}, -1, 1, random);
    if (seed % 3 == 0) arguments["bias"] = bias;
    const Tensor whole = run("opkiln::linear", arguments).only();
    if (seed % 3 == 0)
      arguments["bias"] = Tensor::of(bias.view.dtype, {count, rows}, bias.values());
    const Tensor experts = random_experts(random, tokens, top_k, count);
    arguments["experts"] = experts;
    arguments["expert_count"] = count;
    const Tensor found = run("opkiln::_expert_linear", arguments).only();
    for (int64_t at = 0; at < found.view.numel(); ++at) {
      const int64_t pair = at / rows;
      const auto expert = static_cast<int64_t>(experts.get(pair));
      const int64_t input = has_own_rows ? pair : pair / top_k;
      ASSERT_EQ(found.get(at), whole.get((input * count + expert) * rows + at % rows));
    }
    if (seed % 5 < 2) {
      Tensor orders(DType::kInt32, {count, columns});
      for (int64_t at = 0; at < count * columns; ++at) {
        orders.set(at, static_cast<double>((at + 3 * (at / columns) + 1) % columns));
      }
      arguments.erase("permutation");
      arguments["permutations"] = orders;
    }
    expect_kernels_match_reference("opkiln::_expert_linear", arguments, 3e-4,
                                   bfloat16_rounding_of(columns));
  }
}

// A program for CUDA holds them, and may run on a CPU.
TEST(ExpertLinear, FoldedOpsUseTheKernelsOfThoseThatTheyStandFor) {
  Random random(0);
  Arguments product = random_weight(random, 96, 200, 4);
  product.insert({{"x", Tensor::uniform(DType::kFloat32, {5, 200}, -1, 1, random)},
                  {"experts", random_experts(random, 5, 2, 3)},
                  {"expert_count", int64_t{3}},
                  {"activations", std::string("float")}});
  const Tensor shares = Tensor::uniform(DType::kFloat32, {5, 2}, 0, 1, random);
  for (const Isa isa : available_isas()) {
    const auto result = [&](const std::string& op, const Arguments& arguments) {
      return run("opkiln::" + op, arguments, isa).only();
    };
    const auto folded = [&](const std::string& op, Arguments own) {
      own.insert(product.begin(), product.end());
      return result(op, own);
    };
    const auto gated = [&](const std::string& gate) {
      return folded("_expert_linear_gate", {{"gate", gate}, {"slope", 1.7}, {"limit", 2.5}});
    };
    const Tensor products = result("_expert_linear", product);
    EXPECT_TRUE(gated("silu").same_bits(
        result("_swiglu", {{"gate_and_up", products}, {"activation", std::string("silu")}})));
    EXPECT_TRUE(gated("clamped").same_bits(
        result("_clamped_swiglu", {{"pairs", products}, {"slope", 1.7}, {"limit", 2.5}})));
    EXPECT_TRUE(
        folded("_expert_linear_mix", {{"shares", shares}})
            .same_bits(result("_mix_experts", {{"outputs", products}, {"shares", shares}})));
  }
}

TEST(ExpertLinear, RefusesWhatWouldReadElsewhere) {
  Random random(0);
  Arguments good = weight_of(Tensor::full(DType::kUInt8, {32, 32}, 1), 4, 32, 1);
  good.insert({{"x", Tensor::full(DType::kFloat32, {3, 32}, 1)},
               {"experts", random_experts(random, 3, 2, 2)},
               {"expert_count", int64_t{2}},
               {"activations", std::string("int8")}});
  const auto error_with = [&](const char* name, const Value& value) {
    Arguments arguments = good;
    arguments[name] = value;
    return run("opkiln::_expert_linear", arguments).error;
  };
  EXPECT_EQ(run("opkiln::_expert_linear", good).error, "");
  EXPECT_CONTAINS(error_with("experts", Tensor::full(DType::kInt64, {3, 2}, 2)), "0 to 1, got 2");
  EXPECT_CONTAINS(error_with("experts", Tensor::full(DType::kInt64, {3, 2}, -1)), "got -1");
  EXPECT_CONTAINS(error_with("expert_count", int64_t{4}), "a multiple of 16");
  EXPECT_CONTAINS(error_with("x", Tensor::full(DType::kFloat32, {2, 32}, 1)), "x must be");
  EXPECT_CONTAINS(error_with("x", Tensor::full(DType::kFloat32, {3, 1, 32}, 1)), "x must be");
  EXPECT_CONTAINS(error_with("permutations", Tensor::full(DType::kInt32, {2, 32}, 32)), "0 to 31");
}

TEST(Mixing, MatchesTheReference) {
  for (int seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const int64_t tokens = between(random, 0, 20);
    const int64_t top_k = between(random, 1, 4);
    const int64_t width = 2 * between(random, 0, 400);
    const DType dtype = any_float(random);
    const Tensor outputs = Tensor::uniform(dtype, {tokens, top_k, width}, -9, 9, random);
    expect_kernels_match_reference("opkiln::_clamped_swiglu",
                                   {{"pairs", outputs}, {"slope", 1.702}, {"limit", 7.0}}, 2e-5);
    Arguments arguments = {
        {"outputs", outputs},
        {"shares", Tensor::uniform(DType::kFloat32, {tokens, top_k}, 0, 1, random)}};
    if (seed % 2 == 0) arguments["shared"] = Tensor::uniform(dtype, {tokens, width}, -9, 9, random);
    if (seed % 4 == 0) {
      arguments["shared_share"] = Tensor::uniform(DType::kFloat32, {tokens, 1}, 0, 1, random);
    }
    expect_kernels_match_reference("opkiln::_mix_experts", arguments, 5e-6);
  }
}

}  // namespace
}  // namespace opkiln::testing
