#include "support/weights.h"

#include <algorithm>
#include <numeric>

namespace opkiln::testing {
namespace {

Arguments format_of(int64_t rows, int64_t columns, int64_t bits, int64_t group_size) {
  return {{"out_features", rows},
          {"in_features", columns},
          {"bits", bits},
          {"group_size", group_size},
          {"layout", int64_t{1}}};
}

}  // namespace

Tensor random_levels(Random& random) {
  const int64_t most = pick(random, {int64_t{12}, int64_t{127}, int64_t{1} << 24});
  std::vector<double> levels(16);
  for (double& level : levels) level = static_cast<double>(between(random, -most, most));
  levels[random() % 16] = 1;
  for (double& level : levels) level *= 7.7 / static_cast<double>(most);
  return Tensor::of(DType::kFloat32, {16}, levels);
}

Arguments random_weight(Random& random, int64_t rows, int64_t columns, int64_t bits) {
  const bool has_super_scales = random() % 5 == 0;
  const int64_t group_size = has_super_scales ? pick(random, {16, 32, 128})
                                              : pick(random, {16, 32, 32, 32, 64, 96, 128, 4096});
  const int64_t row_tiles = ceil_div(rows, 16);
  const std::vector<int64_t> per_group = {row_tiles, ceil_div(columns, group_size), 16};
  const double levels = 1 << bits;
  Arguments weight = format_of(rows, columns, bits, group_size);
  const auto add = [&](const char* name, DType dtype, const std::vector<int64_t>& shape,
                       double limit) {
    weight.emplace(
        name, Tensor::uniform(dtype, shape, dtype == DType::kUInt8 ? 0 : -limit, limit, random));
  };
  add("codes", DType::kInt32, {row_tiles, ceil_div(columns, 32), bits, 16}, 0x1p31);

  const bool has_offsets = random() % 2 == 0;
  if (has_super_scales) {
    add("scales", DType::kInt8, per_group, 128);
    if (has_offsets) add("offsets", DType::kInt8, per_group, 128);
    add("super_scales", any_float(random),
        {row_tiles, ceil_div(columns, 256), has_offsets ? 2 : 1, 16}, 1 / levels / 128);
  } else {
    add("scales", any_float(random), per_group, 1 / levels);
    if (has_offsets) add("offsets", any_float(random), per_group, 1);
  }
  if (bits == 4 && random() % 2 == 0) {
    weight.emplace("levels", random_levels(random));
  } else {
    if (random() % 5 == 0) add("zeros", DType::kUInt8, per_group, levels);
    if (random() % 5 == 0) weight["zero_point"] = between(random, 0, (1 << bits) - 1);
  }
  if (random() % 5 == 0) {
    std::vector<double> order(columns);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random);
    weight.emplace("permutation", Tensor::of(DType::kInt32, {columns}, order));
  }
  return weight;
}

Arguments weight_of(const Tensor& codes, int64_t bits, int64_t group_size, double scale) {
  const int64_t rows = codes.view.size(0);
  const int64_t columns = codes.view.size(1);
  Arguments weight = format_of(rows, columns, bits, group_size);
  weight.emplace("codes", run("opkiln::_pack_codes", {{"codes", codes}, {"bits", bits}}).only());
  weight.emplace("scales",
                 Tensor::full(DType::kFloat32,
                              {ceil_div(rows, 16), ceil_div(columns, group_size), 16}, scale));
  return weight;
}

}  // namespace opkiln::testing
