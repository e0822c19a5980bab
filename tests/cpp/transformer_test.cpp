#include <gtest/gtest.h>

#include <cmath>

#include "support/harness.h"

namespace opkiln::testing {
namespace {

TEST(RmsNorm, MatchesTheReference) {
  for (int seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const std::vector<int64_t> shape = {between(random, 0, 70), between(random, 0, 600)};
    const DType dtype = any_float(random);
    Arguments arguments = {
        {"x", Tensor::uniform(dtype, shape, -9, 9, random)},
        {"weight", Tensor::uniform(any_float(random), {shape[1]}, -2, 2, random)},
        {"eps", 1e-2}};
    if (seed % 2 == 0) arguments.emplace("residual", Tensor::uniform(dtype, shape, -9, 9, random));
    expect_kernels_match_reference("opkiln::_rms_norm", arguments, 3e-6);
  }
}

TEST(Swiglu, MatchesTheReference) {
  for (int seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const double limit = seed % 3 == 0 ? 120 : 4;
    const Tensor x =
        Tensor::uniform(any_float(random), {between(random, 0, 70), 2 * between(random, 0, 400)},
                        -limit, limit, random);
    const std::string activation = seed % 2 == 0 ? "silu" : "gelu_tanh";
    expect_kernels_match_reference(
        "opkiln::_swiglu", {{"gate_and_up", x}, {"activation", activation}}, 3e-7 * limit * limit);
  }
}

TEST(SoftCap, MatchesTheReference) {
  for (int seed = 0; seed < 10; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const double limit = seed % 2 == 0 ? 4000 : 40;
    const Tensor x =
        Tensor::uniform(DType::kFloat32, {seed, between(random, 1, 3000)}, -limit, limit, random);
    expect_kernels_match_reference("opkiln::_soft_cap", {{"x", x}, {"cap", 30.0}}, 2e-5);
  }
}

TEST(DenseLinear, MatchesTheReference) {
  for (int seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const int64_t tokens = pick(random, {0, 1, 1, 1, 2, 8, 9, 19});
    const int64_t rows = between(random, 0, seed % 2 == 0 ? 9 : 300);
    const int64_t columns = seed % 5 == 0 ? seed : between(random, 1, 700);
    Arguments arguments = {
        {"x", Tensor::uniform(any_float(random), {tokens, columns}, -1, 1, random)},
        {"weight", Tensor::uniform(any_float(random), {rows, columns}, -1, 1, random)}};
    if (seed % 3 == 0) {
      arguments.emplace("bias", Tensor::uniform(any_float(random), {rows}, -1, 1, random));
    }
    expect_kernels_match_reference("opkiln::_dense_linear", arguments, 3e-5, 0.1);
  }
}

struct Heads {
  int64_t key_heads;
  int64_t group;
  int64_t size;
};

// A cache that is written up to `position`. What lies past that is NaN, and must not be used.
Arguments attention_at(Random& random, int64_t position, int64_t tokens, int64_t spare,
                       const Heads& shape) {
  const int64_t key_heads = shape.key_heads;
  const int64_t heads = key_heads * shape.group;
  const int64_t size = shape.size;
  const int64_t blocks = ceil_div(position + tokens, 16) + spare;
  Tensor keys = Tensor::uniform(DType::kFloat16, {key_heads, blocks, size, 16}, -2, 2, random);
  Tensor values = Tensor::uniform(DType::kFloat16, {key_heads, 16 * blocks, size}, -1, 1, random);
  for (int64_t index = 0; index < keys.view.numel(); ++index) {
    if (index / (16 * size) % blocks * 16 + index % 16 >= position) keys.set(index, NAN);
    if (index / size % (16 * blocks) >= position) values.set(index, NAN);
  }
  return {{"qkv", Tensor::uniform(any_float(random), {tokens, (heads + 2 * key_heads) * size}, -1,
                                  1, random)},
          {"angles", Tensor::uniform(DType::kFloat32, {tokens, 2, size / 2}, -1, 1, random)},
          {"position", Tensor::full(DType::kInt64, {1}, position)},
          {"key_cache", keys},
          {"value_cache", values},
          {"heads", heads},
          {"scale", 0.5},
          {"eps", 1e-3}};
}

Arguments attention_at(Random& random, int64_t position, int64_t tokens, int64_t spare) {
  return attention_at(
      random, position, tokens, spare,
      {between(random, 1, 2), pick(random, {1, 3, 4, 7}), pick(random, {16, 16, 48, 80})});
}

TEST(Attention, MatchesTheReference) {
  for (int seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const int64_t position = pick(random, {0, 5, 100, 127, 128, 270, 1560});
    Arguments arguments =
        attention_at(random, position, pick(random, {0, 1, 1, 2, 5, 19, 50}), seed % 2);
    if (seed % 3 == 0) arguments.emplace("window", int64_t{pick(random, {1, 20, 130})});
    const int64_t size = std::get<Tensor>(arguments["key_cache"]).view.size(2);
    for (const char* norm : {"query_norm", "key_norm"}) {
      if (seed % 4 == 0)
        arguments.emplace(norm, Tensor::uniform(any_float(random), {size}, 0, 1, random));
    }
    if (seed % 2 == 0) {
      arguments.insert({{"query_scale", 8.0}, {"key_scale", 2.0}, {"value_scale", 4.0}});
    }
    // A key near a tie can round to either float16.
    expect_kernels_match_reference("opkiln::_attention", arguments, 2e-4);
  }
}

// Decode streams what all its rows see. Windows and a second token leave edges on both sides.
TEST(Attention, DecodeMatchesTheReferenceAroundItsEdges) {
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    Arguments arguments = attention_at(random, between(random, 14, 900), 1 + seed % 2, seed % 3);
    if (seed % 4 < 2) arguments.emplace("window", between(random, 15, 300));
    expect_kernels_match_reference("opkiln::_attention", arguments, 2e-4);
  }
}

// Each size of group has a kernel of its own. The threads' runs of parts cross from head to head.
TEST(Attention, LongDecodeMatchesTheReferenceForEachGroup) {
  for (int64_t group = 1; group <= 9; ++group) {
    SCOPED_TRACE("group " + std::to_string(group));
    Random random(group);
    const Heads heads{3, group, group % 4 == 0 ? 128 : 64};
    expect_kernels_match_reference(
        "opkiln::_attention", attention_at(random, between(random, 700, 1700), 1, 0, heads), 2e-4);
  }
}

// The scores lie hundreds apart, so a row's running peak must rise many times.
TEST(Attention, SharpScoresMatchTheReference) {
  for (const int64_t tokens : {1, 50}) {
    Random random(2);
    Arguments arguments = attention_at(random, 300, tokens, 0);
    arguments.insert_or_assign("scale", 40.0);
    expect_kernels_match_reference("opkiln::_attention", arguments, 2e-4);
  }
}

TEST(Attention, UsesNothingThatWasNeverWritten) {
  for (const Isa isa : available_isas()) {
    for (const int64_t tokens : {1, 30}) {
      Random random(1);
      for (const double y :
           run("opkiln::_attention", attention_at(random, 130, tokens, 9), isa).only().values()) {
        ASSERT_LE(std::abs(y), 1) << name_of(isa);
      }
    }
  }
}

TEST(Attention, APositionPastTheCacheIsAnError) {
  Random random(1);
  Arguments arguments = attention_at(random, 14, 2, 0);
  for (const double position : {15.0, -1.0, 0x1p62}) {
    arguments.insert_or_assign("position", Tensor::full(DType::kInt64, {1}, position));
    EXPECT_CONTAINS(run("opkiln::_attention", arguments).error,
                    position == 15 ? "don't fit the context of 16" : "must be from 0 to");
  }
}

Tensor table_of(DType dtype, int64_t rows, const std::vector<int64_t>& values) {
  Tensor table = Tensor::full(dtype, {rows, static_cast<int64_t>(values.size()) / rows}, 0);
  for (size_t at = 0; at < values.size(); ++at) table.set(at, values[at]);
  return table;
}

// Three sequences whose pages are shuffled. The first two share a page.
Arguments paged_batch(Random& random, int64_t prompt_tokens) {
  Arguments arguments = attention_at(random, 8 * 128, prompt_tokens + 2, 0);
  const int64_t position = between(random, 128, 383);
  arguments.insert_or_assign(
      "position", table_of(DType::kInt64, 3, {2, position, 1, 0, 250, prompt_tokens, 1, 256, 1}));
  arguments.emplace("pages", table_of(DType::kInt32, 3, {3, 4, 0, 3, 7, 5, 1, 2, 6}));
  return arguments;
}

TEST(Attention, EachFormMatchesTheReferenceOnABatchInPages) {
  for (int seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    Arguments arguments = paged_batch(random, pick(random, {0, 1, 2, 19}));
    const int64_t heads = std::get<int64_t>(arguments["heads"]);
    const int64_t size = std::get<Tensor>(arguments["key_cache"]).view.size(2);
    const int64_t tokens = std::get<Tensor>(arguments["qkv"]).view.size(0);
    const auto uniform = [&](const std::vector<int64_t>& shape, double most) {
      return Tensor::uniform(DType::kFloat32, shape, -most, most, random);
    };
    if (seed % 2 == 0) arguments.emplace("window", between(random, 1, 200));
    if (seed % 3 == 0) arguments.emplace("sinks", uniform({heads}, 30));
    if (seed % 4 == 1) arguments.insert({{"soft_cap", 1.5}, {"norms_values", true}});
    if (seed % 4 == 2) arguments.insert({{"query_growth", 0.3}, {"growth_period", int64_t{64}}});
    if (seed % 5 == 0) arguments.insert_or_assign("angles", uniform({tokens, 2, seed % 7}, 1));
    if (seed % 7 == 3) {
      arguments.emplace("only_reads", true);
      arguments.insert_or_assign("qkv", uniform({tokens, heads * size}, 1));
    }
    expect_kernels_match_reference("opkiln::_attention", arguments, 2e-4);
  }
}

// Kernels are compared on one cache, since a value near a tie can round either way.
TEST(Attention, AnInt8CacheIsReadExactlyAndIsCloseToFloat16) {
  for (int seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const Heads heads{2, 1 + seed, seed % 2 == 0 ? 16 : 48};
    Arguments arguments = attention_at(random, 0, 70, 1, heads);
    const std::vector<double> in_float16 = run("opkiln::_attention", arguments).only().values();
    for (const Isa isa : available_isas()) {
      SCOPED_TRACE(name_of(isa));
      // All bits set make a scale of NaN, which must not be used.
      arguments.insert_or_assign("key_cache",
                                 Tensor::full(DType::kInt8, {2, 6, heads.size + 4, 16}, -1));
      arguments.insert_or_assign("value_cache",
                                 Tensor::full(DType::kInt8, {2, 96, heads.size + 4}, -1));
      const std::vector<double> found = run("opkiln::_attention", arguments, isa).only().values();
      for (size_t at = 0; at < found.size(); ++at) ASSERT_NEAR(found[at], in_float16[at], 2e-2);
    }
    const int64_t tokens = seed % 4 == 3 ? 9 : 1;
    arguments.insert_or_assign(
        "qkv",
        Tensor::uniform(DType::kFloat32, {tokens, 2 * heads.group * heads.size}, -1, 1, random));
    arguments.insert_or_assign("angles", Tensor::full(DType::kFloat32, {tokens, 2, 8}, 0.7));
    arguments.insert_or_assign("position", Tensor::full(DType::kInt64, {1}, 70 - tokens));
    arguments.emplace("only_reads", true);
    expect_kernels_match_reference("opkiln::_attention", arguments, 1e-5);
  }
}

TEST(Attention, ABadRunOrPageIsAnError) {
  Random random(1);
  const auto error_with = [&](const char* name, int64_t index, double value) {
    Arguments arguments = paged_batch(random, 2);
    std::get<Tensor>(arguments[name]).set(index, value);
    return run("opkiln::_attention", arguments).error;
  };
  EXPECT_CONTAINS(error_with("position", 0, 3), "names slot 3 of 3");
  EXPECT_CONTAINS(error_with("position", 2, 2), "must hold the step's 4 tokens");
  EXPECT_CONTAINS(error_with("position", 4, 383), "don't fit the context of 384");
  EXPECT_CONTAINS(error_with("pages", 1, 99), "no page of the cache for position 128 of slot 0");
  EXPECT_CONTAINS(error_with("pages", 3, -1), "no page of the cache for position 0 of slot 1");
}

}  // namespace
}  // namespace opkiln::testing
