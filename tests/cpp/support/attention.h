#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "harness.h"

namespace opkiln::testing {

// The arguments of opkiln::_sdpa, in any layout and with any kind of mask.
inline Arguments random_attention(Random& random, int64_t queries, int64_t keys, int64_t size) {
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

}  // namespace opkiln::testing
