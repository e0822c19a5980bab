// The AMX products on a stand-in for their instructions. The ops' tests run the processor's own.
#include <gtest/gtest.h>

#include <cmath>
#include <string>

#include "support/attention.h"
#include "support/harness.h"
#include "support/other_device.h"
#include "support/weights.h"

namespace opkiln::testing {
namespace {

class Amx : public ::testing::Test {
 protected:
  void SetUp() override {
    for (const Isa isa : available_isas()) {
      if (isa == Isa::kAvx2 || isa == Isa::kAvx512) levels_.push_back(isa);
    }
    if (levels_.empty()) GTEST_SKIP() << "this processor lacks avx2";
  }

  void expect_reference(const Arguments& arguments, double absolute,
                        const char* op = "opkiln::linear",
                        const char* stand_in = "amx_stand_in::linear") const {
    const Tensor expected = run(op, arguments).only();
    for (const Isa isa : levels_) {
      const Tensor found = run(stand_in, arguments, isa).only();
      expect_close(found, expected, absolute);
      EXPECT_TRUE(run(stand_in, arguments, isa, 7).only().same_bits(found));
    }
  }

  std::vector<Isa> levels_;
};

TEST_F(Amx, EveryFormIsWithinTheRoundingOfBFloat16) {
  for (int seed = 0; seed < 96; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const int64_t rows = between(random, 1, 70);
    const int64_t columns = between(random, 1, seed % 5 == 0 ? 1200 : 140);
    Arguments arguments = random_weight(random, rows, columns, seed % 8 + 1);
    const bool rounds = random() % 2 == 0;
    arguments["activations"] = std::string(rounds ? "int8" : "float");
    arguments.emplace("x", Tensor::uniform(rounds ? any_float(random) : DType::kBFloat16,
                                           {between(random, 1, 70), columns}, -1, 1, random));
    if (random() % 2 == 0)
      arguments.emplace("bias", Tensor::uniform(any_float(random), {rows}, -1, 1, random));
    arguments["from_float_panels"] = !rounds && random() % 2 == 0;
    expect_reference(arguments, bfloat16_rounding_of(columns));
  }
}

// Whole numbers leave nothing to round, so a single misplaced value shows.
TEST_F(Amx, SmallIntegersAreExactOverManyTasks) {
  Random random(1);
  for (const auto& [tokens, rows, columns] :
       {std::tuple{601, 70, 45}, {17, 600, 70}, {40, 35, 4500}, {300, 35, 1100}}) {
    Arguments arguments =
        weight_of(Tensor::uniform(DType::kUInt8, {rows, columns}, 0, 16, random), 4, 32, 1);
    const Tensor whole = Tensor::uniform(DType::kInt8, {tokens, columns}, -9, 9, random);
    arguments.emplace("x", Tensor::of(DType::kFloat32, whole.shape(), whole.values()));
    arguments["activations"] = std::string("float");
    for (const bool from_float_panels : {false, true}) {
      arguments["from_float_panels"] = from_float_panels;
      expect_reference(arguments, 0);
    }
  }
}

TEST_F(Amx, WhatIsNotFiniteSpoilsOnlyItsOwnTokenOrRow) {
  for (const Isa isa : levels_) {
    for (const double poison : {NAN, INFINITY}) {
      Arguments arguments = weight_of(Tensor::full(DType::kUInt8, {16, 70}, 9), 4, 32, 1);
      // Rounding would carry out of this NaN, and leave zero.
      std::get<Tensor>(arguments.at("scales")).view.as<uint32_t>()[3] = 0x7fffffff;
      Tensor x = Tensor::full(DType::kFloat32, {20, 70}, 1);
      x.set(70 + 69, poison);
      arguments.insert({{"x", x}, {"activations", std::string("int8")}});
      const Tensor y = run("amx_stand_in::linear", arguments, isa).only();
      for (int64_t at = 0; at < y.view.numel(); ++at) {
        ASSERT_TRUE(at / 16 == 1 || at % 16 == 3 ? !std::isfinite(y.get(at)) : y.get(at) == 70)
            << at;
      }
    }
  }
}

TEST_F(Amx, AttentionIsWithinTheRoundingOfBFloat16) {
  for (int seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const int64_t queries = between(random, 1, seed % 5 == 0 ? 450 : 80);
    const int64_t keys = between(random, 0, seed % 4 == 1 ? 300 : 70);
    expect_reference(random_attention(random, queries, keys, pick(random, {3, 32, 70})), 6e-3,
                     "opkiln::_sdpa", "amx_stand_in::sdpa");
  }
}

}  // namespace
}  // namespace opkiln::testing
