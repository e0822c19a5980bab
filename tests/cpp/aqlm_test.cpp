#include <gtest/gtest.h>

#include <cmath>

#include "support/harness.h"

namespace opkiln::testing {
namespace {

struct Scheme {
  int64_t books;
  int bits;
  int64_t in_group;
  int64_t out_group;
};

// Codes take every value of their dtype, so a kernel that forgot the mask would leave its codebook.
Arguments random_weight(const Scheme& scheme, int64_t rows, int64_t groups, Random& random) {
  const bool wide = scheme.bits > 8;
  const double half = wide ? 32768 : 128;
  Tensor codes(wide ? DType::kInt16 : DType::kInt8, {rows, groups, scheme.books});
  for (int64_t index = 0; index < codes.view.numel(); ++index) {
    codes.set(index, static_cast<double>(random() % static_cast<uint32_t>(2 * half)) - half);
  }
  const std::vector<int64_t> books = {scheme.books, int64_t{1} << scheme.bits, scheme.out_group,
                                      scheme.in_group};
  return {{"codes", codes},
          {"codebooks", Tensor::uniform(any_float(random), books, -1, 1, random)},
          {"scales", Tensor::uniform(any_float(random), {rows, 1, 1, 1}, -1, 1, random)}};
}

constexpr double kWithAmx = 4096;  // It rounds the weights to bfloat16.

double tolerance(const Scheme& scheme, int64_t depth) {
  return 1e-6 * std::sqrt(static_cast<double>(scheme.books)) * static_cast<double>(depth + 8) / 8;
}

class AqlmSchemes : public ::testing::TestWithParam<Scheme> {};

TEST_P(AqlmSchemes, KernelsMatchTheReference) {
  const Scheme scheme = GetParam();
  Random random(scheme.books * 100 + scheme.bits);
  // Tokens, rows and columns on both sides of every block of the kernels.
  const int64_t sizes[][3] = {{1, 547, 1200}, {2, 256, 64}, {1, 3, 8},     {5, 290, 100},
                              {3, 21, 1100},  {16, 5, 40},  {31, 70, 600}, {1, 260, 0},
                              {40, 3, 0},     {2, 0, 32},   {1, 16, 64},   {1, 83, 1280},
                              {3, 35, 192},   {4, 530, 128}};
  for (const auto& [tokens, rows, columns] : sizes) {
    SCOPED_TRACE(::testing::Message() << tokens << " x " << rows << " x " << columns);
    const int64_t groups = ceil_div(columns, scheme.in_group);
    const int64_t depth = groups * scheme.in_group;
    Arguments arguments = random_weight(scheme, rows, groups, random);
    arguments["input"] = Tensor::uniform(any_float(random), {tokens, depth}, -1, 1, random);
    if (random() % 2 == 0) {
      arguments["bias"] =
          Tensor::uniform(any_float(random), {rows * scheme.out_group}, -1, 1, random);
    }
    expect_kernels_match_reference("opkiln::aqlm_linear", arguments, tolerance(scheme, depth),
                                   kWithAmx * tolerance(scheme, depth));
  }
}

// Tables of tokens pay only for many rows. These cut the columns, the rows, and neither.
TEST(Aqlm, TallWeightsMatchTheReference) {
  Random random(8);
  const struct {
    Scheme scheme;
    int64_t tokens, rows, groups;
  } cases[] = {{{2, 8, 8, 1}, 15, 4100, 70}, {{1, 8, 8, 1}, 255, 1100, 68},
               {{2, 5, 8, 1}, 16, 6200, 32}, {{3, 8, 16, 1}, 14, 4000, 44},
               {{8, 8, 32, 1}, 13, 4000, 8}, {{1, 8, 64, 1}, 31, 1000, 64}};
  for (const auto& [scheme, tokens, rows, groups] : cases) {
    SCOPED_TRACE(::testing::Message() << tokens << " x " << rows << " x " << groups);
    const int64_t depth = groups * scheme.in_group;
    Arguments arguments = random_weight(scheme, rows, groups, random);
    arguments["input"] = Tensor::uniform(any_float(random), {tokens, depth}, -1, 1, random);
    arguments["bias"] = Tensor::uniform(any_float(random), {rows}, -1, 1, random);
    expect_kernels_match_reference("opkiln::aqlm_linear", arguments, tolerance(scheme, depth),
                                   kWithAmx * tolerance(scheme, depth));
  }
}

TEST_P(AqlmSchemes, GradientsMatchTheReference) {
  const Scheme scheme = GetParam();
  Random random(scheme.books * 100 + scheme.bits);
  for (const int64_t rows : {0, 7, 530}) {
    const int64_t outputs = rows * scheme.out_group;
    Arguments arguments = random_weight(scheme, rows, between(random, 1, 11), random);
    arguments["grad_output"] =
        Tensor::uniform(any_float(random), {between(random, 1, 9), outputs}, -1, 1, random);
    expect_kernels_match_reference("opkiln::_aqlm_linear_backward", arguments,
                                   tolerance(scheme, outputs),
                                   kWithAmx * tolerance(scheme, outputs));
  }
}

INSTANTIATE_TEST_SUITE_P(, AqlmSchemes,
                         ::testing::Values(Scheme{2, 8, 8, 1}, Scheme{1, 8, 8, 1},
                                           Scheme{3, 8, 16, 1}, Scheme{8, 8, 32, 1},
                                           Scheme{2, 5, 8, 1}, Scheme{1, 16, 8, 1},
                                           Scheme{1, 15, 8, 1}, Scheme{1, 12, 16, 1},
                                           Scheme{2, 10, 8, 1}, Scheme{2, 8, 8, 2},
                                           Scheme{2, 3, 3, 1}),
                         [](const auto& info) {
                           const Scheme& s = info.param;
                           return std::to_string(s.books) + "x" + std::to_string(s.bits) + "g" +
                                  std::to_string(s.in_group) + "o" + std::to_string(s.out_group);
                         });

TEST(Aqlm, NegativeCodesCountFromTheEnd) {
  for (const int bits : {8, 12, 15, 16}) {
    const int64_t entries = int64_t{1} << bits;
    Tensor codebooks = Tensor::full(DType::kFloat32, {1, entries, 1, 8}, 0);
    for (int k = 0; k < 8; ++k) codebooks.set((entries - 1) * 8 + k, 1);
    const Arguments arguments = {
        {"input", Tensor::full(DType::kFloat32, {8}, 1)},
        {"codes", Tensor::full(bits > 8 ? DType::kInt16 : DType::kInt8, {256, 1, 1}, -1)},
        {"codebooks", codebooks},
        {"scales", Tensor::full(DType::kFloat32, {256, 1, 1, 1}, 2)}};
    for (const Isa isa : available_isas()) {
      EXPECT_EQ(run("opkiln::aqlm_linear", arguments, isa).only().values(),
                std::vector<double>(256, 16));
    }
  }
}

TEST(Aqlm, SizesPastTheLimitsAreRefused) {
  const auto error_of = [](int64_t rows, const std::vector<int64_t>& codebooks) {
    return run("opkiln::aqlm_linear", {{"input", Tensor(DType::kFloat32, {0, rows * codebooks[3]})},
                                       {"codes", Tensor(DType::kInt16, {0, rows, codebooks[0]})},
                                       {"codebooks", Tensor(DType::kFloat32, codebooks)},
                                       {"scales", Tensor(DType::kFloat32, {0, 1, 1, 1})}})
        .error;
  };
  EXPECT_CONTAINS(error_of(1, {0, 2, 1, 8}), "codebooks must hold 1 to 256 codebooks, got 0");
  EXPECT_CONTAINS(error_of(1, {257, 2, 1, 8}), "codebooks must hold 1 to 256 codebooks, got 257");
  EXPECT_CONTAINS(error_of(1, {1, 131072, 1, 1}), "at most 65536, got 131072");
  EXPECT_CONTAINS(error_of(1, {1, 2, 1, 0}), "codebooks must have group sizes from 1 to 1024");
  EXPECT_CONTAINS(error_of(1 << 28, {1, 2, 1, 8}), "at most 1073741824 rows and columns");
}

}  // namespace
}  // namespace opkiln::testing
