#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <string>

#include "kernels/cpu/blocking.h"
#include "opkiln/packed_weight.h"
#include "support/harness.h"
#include "support/weights.h"

namespace opkiln::testing {
namespace {

const std::string kModes[] = {"float", "int8", "int8_per_token"};

// Of a float sum of `depth` terms, each at most 2, allowing for the terms that cancel.
double rounding_of(int64_t depth) { return 4e-6 * (1 + std::sqrt(static_cast<double>(depth))); }

int64_t any_tokens(Random& random) {
  return random() % 8 == 0 ? between(random, 15, 60) : between(random, 0, 14);
}

Arguments with_input(Arguments weight, const Tensor& x, const std::string& mode) {
  weight.insert({{"x", x}, {"activations", mode}});
  return weight;
}

class EveryWidth : public ::testing::TestWithParam<int64_t> {};
INSTANTIATE_TEST_SUITE_P(Bits, EveryWidth, ::testing::Range<int64_t>(1, 9));

TEST_P(EveryWidth, LinearMatchesTheReference) {
  for (int seed = 0; seed < 36; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(100 * GetParam() + seed);
    const int64_t rows = between(random, 0, 70);
    const int64_t columns = between(random, 0, seed % 4 == 0 ? 1200 : 140);
    Tensor x = Tensor::uniform(any_float(random), {any_tokens(random), columns}, -1, 1, random);
    if (random() % 4 == 0) x = x.scattered(random);
    Arguments arguments =
        with_input(random_weight(random, rows, columns, GetParam()), x, kModes[seed % 3]);
    if (random() % 2 == 0)
      arguments.emplace("bias", Tensor::uniform(any_float(random), {rows}, -1, 1, random));
    const bool is_exact = seed % 3 != 1 && x.view.dtype != DType::kBFloat16;
    expect_kernels_match_reference("opkiln::linear", arguments, rounding_of(columns),
                                   is_exact ? 0 : bfloat16_rounding_of(columns));
  }
}

TEST_P(EveryWidth, BackwardMatchesTheReference) {
  for (int seed = 0; seed < 6; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(100 * GetParam() + seed);
    const int64_t rows = between(random, 0, seed == 0 ? 1100 : 70);
    Arguments arguments = random_weight(random, rows, between(random, 0, 140), GetParam());
    arguments.emplace(
        "grad_y", Tensor::uniform(any_float(random), {any_tokens(random), rows}, -1, 1, random));
    expect_kernels_match_reference("opkiln::_linear_backward", arguments, rounding_of(rows),
                                   bfloat16_rounding_of(rows));
  }
}

TEST_P(EveryWidth, EmbeddingHasTheBitsOfTheReference) {
  for (int seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(100 * GetParam() + seed);
    const int64_t rows = between(random, 1, 50);
    Arguments arguments = random_weight(random, rows, between(random, 0, 700), GetParam());
    arguments.emplace("indices", Tensor::uniform(pick(random, {DType::kInt32, DType::kInt64}),
                                                 {2, any_tokens(random)}, 0, rows, random));
    arguments.emplace("dtype", any_float(random));
    expect_kernels_match_reference("opkiln::embedding", arguments, 0);
  }
}

// The greatest code times the greatest activation, in every column, is what overflows int16.
TEST_P(EveryWidth, ExtremeProductsDoNotSaturate) {
  const int64_t bits = GetParam();
  for (const int64_t code : {int64_t{0}, (int64_t{1} << bits) - 1}) {
    const Arguments weight = weight_of(Tensor::full(DType::kUInt8, {16, 64}, code), bits, 32, 1);
    for (const double value : {-1.0, 1.0}) {
      const double expected = value * 64 * static_cast<double>(code - (1 << (bits - 1)));
      for (const int64_t tokens : {1, 3, 13}) {
        const Tensor x = Tensor::full(DType::kFloat32, {tokens, 64}, value);
        for (const std::string& mode : kModes) {
          for (const Isa isa : available_isas()) {
            for (const double y :
                 run("opkiln::linear", with_input(weight, x, mode), isa).only().values()) {
              ASSERT_NEAR(y, expected, 1e-6 * std::abs(expected)) << name_of(isa) << " " << mode;
            }
          }
        }
      }
    }
  }
}

// With no offsets, the kernels for one token, for a few and for many do the same arithmetic.
TEST_P(EveryWidth, ARoundedTokenHasTheSameBitsInEveryKernel) {
  const int64_t bits = GetParam();
  Random random(bits);
  for (const int64_t group : {16, 32, 128}) {
    const Tensor codes = Tensor::uniform(DType::kUInt8, {37, 640}, 0, 1 << bits, random);
    Arguments weight = weight_of(codes, bits, group, 1);
    auto& scales = std::get<Tensor>(weight.at("scales"));
    scales = Tensor::uniform(DType::kFloat16, scales.shape(), -1, 1, random);
    for (const Isa isa : available_isas()) {
      if (isa == Isa::kReference) continue;
      const auto first_token_of = [&](int64_t tokens) {
        Random same(1);
        const Tensor x = Tensor::uniform(DType::kFloat32, {tokens, 640}, -1, 1, same);
        auto y = run("opkiln::linear", with_input(weight, x, "int8"), isa).only().values();
        y.resize(37);
        return y;
      };
      const std::vector<double> alone = first_token_of(1);
      for (const int64_t tokens : {2, 4, 13}) {
        EXPECT_EQ(first_token_of(tokens), alone) << name_of(isa) << " " << group;
      }
    }
  }
}

// Large enough for several tasks in both directions, with a ragged last one.
TEST(Linear, ManyTasksMatchTheReference) {
  Random random(7);
  for (const std::string& mode : kModes) {
    for (const auto& [tokens, rows, columns] :
         {std::tuple{401, 70, 45}, {1, 700, 300}, {7, 300, 200}}) {
      const Tensor x = Tensor::uniform(DType::kFloat32, {tokens, columns}, -1, 1, random);
      expect_kernels_match_reference(
          "opkiln::linear", with_input(random_weight(random, rows, columns, 4), x, mode),
          rounding_of(columns), mode == "int8" ? bfloat16_rounding_of(columns) : 0);
    }
  }
}

// The forms that have kernels of their own, which read from one to four rows of tiles at once.
TEST_P(EveryWidth, OneTokenMatchesTheReferenceInEachCommonForm) {
  const int64_t bits = GetParam();
  const double levels = 1 << bits;
  Random random(bits);
  const int64_t columns = round_up(8192 / bits, 32) - 3;
  const int64_t row_tiles = between(random, 17, 19);
  Arguments call =
      with_input(weight_of(Tensor::full(DType::kUInt8, {1, columns}, 0), bits, 32, 1),
                 Tensor::uniform(DType::kFloat32, {1, columns}, -1, 1, random), "int8");
  const auto set = [&](const char* name, DType dtype, std::vector<int64_t> shape, double limit) {
    shape.insert(shape.begin(), row_tiles);
    shape.push_back(16);
    call.insert_or_assign(
        name, Tensor::uniform(dtype, shape, dtype == DType::kUInt8 ? 0 : -limit, limit, random));
  };
  const auto check = [&] {
    for (const std::string& mode : {kModes[0], kModes[1]}) {
      call["activations"] = mode;
      expect_kernels_match_reference("opkiln::linear", call, rounding_of(columns));
    }
  };
  call["out_features"] = 16 * row_tiles - 3;
  set("codes", DType::kInt32, {ceil_div(columns, 32), bits}, 0x1p31);

  int64_t group_size = std::array<int64_t, 4>{32, 128, 1024, 9600}[bits % 4];
  call["group_size"] = group_size;
  for (const char* name : {"scales", "offsets"}) {
    set(name, DType::kFloat16, {ceil_div(columns, group_size)}, 1 / levels);
    check();
  }
  set("zeros", DType::kUInt8, {ceil_div(columns, group_size)}, levels);
  check();
  call.erase("offsets");
  check();

  // As in GGUF's K types.
  call.erase("zeros");
  call["group_size"] = group_size = bits == 4 || bits == 5 ? 32 : 16;
  int64_t factors = 0;
  for (const char* name : {"scales", "offsets"}) {
    set(name, DType::kInt8, {ceil_div(columns, group_size)}, 128);
    set("super_scales", DType::kFloat16, {ceil_div(columns, 256), ++factors}, 1 / levels / 128);
    check();
  }
}

// Each kind of table, in the forms that have a kernel for one token, at each kernel's token count.
TEST(Levels, LinearMatchesTheReferenceInEachForm) {
  for (int seed = 0; seed < 45; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const int64_t rows = between(random, 17, 40);
    const int64_t columns = between(random, 1, seed % 4 == 0 ? 600 : 100);
    const int64_t group_size = std::array<int64_t, 5>{32, 16, 64, 32, 16}[seed % 5];
    Arguments call =
        weight_of(Tensor::uniform(DType::kUInt8, {rows, columns}, 0, 16, random), 4, group_size, 1);
    call.emplace("levels", random_levels(random));
    auto& scales = std::get<Tensor>(call.at("scales"));
    if (seed % 5 < 3) {
      const DType dtype = group_size == 64 ? DType::kFloat32 : DType::kFloat16;
      scales = Tensor::uniform(dtype, scales.shape(), -0.2, 0.2, random);
    } else {
      const bool is_nvfp4 = group_size == 16;
      scales = Tensor::uniform(is_nvfp4 ? DType::kFloat16 : DType::kInt8, scales.shape(), -32, 32,
                               random);
      const std::vector<int64_t> shape = {ceil_div(rows, 16), ceil_div(columns, 256), 1, 16};
      call.emplace("super_scales", Tensor::uniform(is_nvfp4 ? DType::kFloat32 : DType::kFloat16,
                                                   shape, -0.006, 0.006, random));
    }
    for (const int64_t tokens : {int64_t{1}, pick<int64_t>(random, {2, 3, 7, 35})}) {
      const Tensor x = Tensor::uniform(DType::kFloat32, {tokens, columns}, -1, 1, random);
      for (const std::string& mode : kModes) {
        expect_kernels_match_reference("opkiln::linear", with_input(call, x, mode),
                                       rounding_of(columns),
                                       mode == "int8" ? bfloat16_rounding_of(columns) : 0);
      }
    }
  }
}

TEST(Levels, ExtremeProductsDoNotSaturate) {
  for (const double end : {15.0, 16.0, 127.0}) {
    std::vector<double> levels(16, 1);
    levels[0] = -end;
    levels[1] = end;
    for (const int code : {0, 1}) {
      Arguments weight = weight_of(Tensor::full(DType::kUInt8, {16, 64}, code), 4, 32, 1);
      weight.emplace("levels", Tensor::of(DType::kFloat32, {16}, levels));
      for (const auto& [tokens, value] : {std::pair{1, 1.0}, {1, -1.0}, {3, -1.0}, {40, 1.0}}) {
        const Tensor x = Tensor::full(DType::kFloat32, {tokens, 64}, value);
        for (const Isa isa : available_isas()) {
          const Tensor y = run("opkiln::linear", with_input(weight, x, "int8"), isa).only();
          EXPECT_NEAR(y.get(0), 64 * value * levels[code], 1e-2) << name_of(isa) << " " << end;
        }
      }
    }
  }
}

TEST(ShrinkingTasks, CoverEachItemOnceAndInOrder) {
  Random random(3);
  for (int trial = 0; trial < 2000; ++trial) {
    const int64_t items = between(random, 0, int64_t{1} << between(random, 0, 26));
    const cpu::ShrinkingTasks tasks(items, between(random, 0, 1 << between(random, 0, 22)),
                                    static_cast<int>(between(random, 1, 40)));
    int64_t covered = 0;
    for (int64_t task = 0; task < tasks.count(); ++task) {
      const auto [begin, end] = tasks.range(task);
      ASSERT_TRUE(begin == covered && end > begin) << "trial " << trial;
      covered = end;
    }
    ASSERT_EQ(covered, items) << "trial " << trial;
  }
}

TEST(Linear, ANonFiniteTokenSpoilsOnlyItself) {
  Random random(5);
  for (const std::string& mode : kModes) {
    for (const double poison : {NAN, -NAN, INFINITY, -INFINITY}) {
      for (const int64_t tokens : {2, 3, 15}) {
        const Arguments weight = random_weight(random, 20, 70, between(random, 1, 8));
        for (const Isa isa : available_isas()) {
          Tensor x = Tensor::uniform(DType::kFloat32, {tokens, 70}, -1, 1, random);
          const Tensor clean = run("opkiln::linear", with_input(weight, x, mode), isa).only();
          x.set(70 + between(random, 0, 69), poison);
          const Tensor y = run("opkiln::linear", with_input(weight, x, mode), isa).only();
          for (int64_t index = 0; index < y.view.numel(); ++index) {
            ASSERT_TRUE(index / 20 == 1 ? !std::isfinite(y.get(index))
                                        : y.get(index) == clean.get(index))
                << name_of(isa) << " " << mode << " " << poison << " at " << index;
          }
        }
      }
    }
  }
}

TEST(Linear, ErrorsNameTheArgument) {
  const auto error = [](const std::string& name, const Value& value) {
    Arguments arguments = with_input(weight_of(Tensor::full(DType::kUInt8, {16, 64}, 1), 4, 32, 1),
                                     Tensor::full(DType::kFloat32, {1, 64}, 1), "int8");
    arguments.insert_or_assign(name, value);
    return run("opkiln::linear", arguments).error;
  };
  EXPECT_EQ(error("bits", int64_t{9}), "bits must be from 1 to 8, got 9");
  EXPECT_EQ(error("layout", int64_t{2}), "layout must be 1, got 2");
  EXPECT_EQ(error("group_size", int64_t{40}), "group_size must be 16 or a multiple of 32, got 40");
  EXPECT_EQ(error("zero_point", int64_t{16}), "zero_point must be a code of 4 bits, got 16");
  EXPECT_CONTAINS(error("levels", Tensor::full(DType::kFloat32, {15}, 1)), "levels must have");
  EXPECT_CONTAINS(error("levels", Tensor::full(DType::kFloat32, {16}, NAN)), "must be finite");
  EXPECT_CONTAINS(error("codes", Tensor(DType::kInt32, {1, 1, 4, 16})), "codes must have shape");
  EXPECT_CONTAINS(error("x", Tensor(DType::kFloat32, {1, 63})), "x must have shape");
  EXPECT_CONTAINS(error("scales", Tensor(DType::kInt8, {1, 2, 16})), "scales must be float32");
  EXPECT_CONTAINS(error("super_scales", Tensor(DType::kFloat16, {1, 1, 1, 16})),
                  "scales must be int8");
  EXPECT_CONTAINS(error("permutation", Tensor::full(DType::kInt32, {64}, 0)),
                  "permutation must hold");
  EXPECT_CONTAINS(error("permutation", Tensor::full(DType::kInt32, {64}, 64)),
                  "permutation must hold");
}

TEST(Embedding, ABadIndexIsAnError) {
  for (const double index : {10.0, -1.0, 0x1p40}) {
    Arguments arguments = weight_of(Tensor::full(DType::kUInt8, {10, 32}, 1), 4, 32, 1);
    arguments.insert(
        {{"indices", Tensor::of(DType::kInt64, {2}, {0, index})}, {"dtype", DType::kFloat32}});
    for (const Isa isa : available_isas()) {
      EXPECT_CONTAINS(run("opkiln::embedding", arguments, isa).error,
                      "indices must be from 0 to 9");
    }
  }
}

TEST(Int4mv, MatchesTheReference) {
  for (int seed = 0; seed < 90; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    // The last third have the shapes of the kernel for one token.
    const bool one = seed >= 60;
    const int64_t tokens = one ? 1 : any_tokens(random);
    const int64_t rows = one ? between(random, 64, 400) : between(random, 0, 70);
    const int64_t columns =
        one ? 32 * between(random, 1, 20) : 2 * between(random, 0, seed % 4 == 0 ? 600 : 70);
    const int64_t group_size = pick(random, {16, 32, 64, 96, 256});
    expect_kernels_match_reference(
        "opkiln::int4mv",
        {{"A", Tensor::uniform(any_float(random), {tokens, columns}, -1, 1, random)},
         {"B", Tensor::uniform(DType::kUInt8, {rows, columns / 2}, 0, 256, random)},
         {"group_size", group_size},
         {"scales_and_zeros",
          Tensor::uniform(any_float(random), {ceil_div(columns, group_size), rows, 2}, -0.2, 0.2,
                          random)}},
        rounding_of(columns), bfloat16_rounding_of(columns));
  }
}

TEST(Quantize, AWeightOnAGridIsRecoveredExactly) {
  Random random(11);
  for (int64_t bits = 2; bits <= 8; ++bits) {
    Tensor w = Tensor::uniform(DType::kFloat32, {5, 40}, 0, 1 << bits, random);
    const double half = 1 << (bits - 1);
    for (int64_t index = 0; index < 200; ++index) {
      w.set(index, 0.25 * ((index % 4 == 0 ? 0 : std::floor(w.get(index))) - half));
    }
    const Result result = run("opkiln::_quantize",
                              {{"w", w},
                               {"bits", bits},
                               {"group_size", int64_t{32}},
                               {"symmetric", true},
                               {"precision", DType::kFloat16}},
                              Isa::kReference, 2);
    for (int64_t index = 0; index < 200; ++index) {
      const double scale = result[1].get(index / 40 * 2 + index % 40 / 32);
      ASSERT_EQ(scale * (result[0].get(index) - half), w.get(index))
          << bits << " bits, at " << index;
    }
  }
}

}  // namespace
}  // namespace opkiln::testing
