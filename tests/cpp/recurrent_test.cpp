#include <gtest/gtest.h>

#include <cmath>

#include "support/harness.h"

namespace opkiln::testing {
namespace {

constexpr int64_t kSlots = 3;

struct Step {
  Tensor position;
  int64_t tokens;
};

// One run, or two that leave a slot out. The state of one that starts a text must not be read.
Step any_step(Random& random, Tensor& state, int64_t most_tokens) {
  const int64_t first = pick<int64_t>(random, {0, 1, 2, 5, 6, 17, most_tokens});
  const int64_t position = pick(random, {0, 1, 11, 32});
  const int64_t slot_size = state.view.numel() / kSlots;
  for (int64_t at = 0; at < slot_size && position == 0 && first > 0; ++at) state.set(at, NAN);
  if (random() % 2 == 0) return {Tensor::full(DType::kInt64, {1}, position), first};
  const int64_t other = between(random, 0, 9);
  const std::vector<int64_t> runs = {2, 7, other, 0, position, first};
  return {Tensor::of(DType::kInt64, {2, 3}, {runs.begin(), runs.end()}), first + other};
}

Tensor floats(const std::vector<int64_t>& shape, double low, double high, Random& random) {
  return Tensor::uniform(DType::kFloat32, shape, low, high, random);
}

TEST(CausalConv, MatchesTheReference) {
  for (int seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const bool is_gated = seed % 2 == 0;
    const int64_t taps = pick(random, {2, 3, 4, 8});
    const int64_t channels = seed % 8 < 2 ? 523 : between(random, 1, 70);
    Tensor history = floats({kSlots, taps - 1, channels}, -1, 1, random);
    const Step step = any_step(random, history, 66);
    const int64_t columns = channels * (is_gated ? 3 : 1) + seed % 3;
    Arguments arguments = {
        {"x", Tensor::uniform(any_float(random), {step.tokens, columns}, -1, 1, random)},
        {"position", step.position},
        {"history", history},
        {"weight", floats({taps, channels}, -1, 1, random)},
        {"form", std::string(is_gated ? "gated" : "silu")}};
    if (seed % 3 == 0) arguments.emplace("bias", floats({channels}, -1, 1, random));
    expect_kernels_match_reference("opkiln::_causal_conv", arguments, 3e-6);
  }
}

TEST(GatedDelta, MatchesTheReference) {
  for (int seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const int64_t key_heads = between(random, 1, 2);
    const int64_t heads = key_heads * between(random, 1, 2);
    const int64_t keys = seed == 4 ? 80 : pick(random, {16, 32});
    const int64_t values = pick(random, {16, 48});
    Tensor state = floats({kSlots, heads, keys, values}, -1, 1, random);
    const Step step = any_step(random, state, 40);
    const DType dtype = any_float(random);
    const auto input = [&](int64_t columns) {
      return Tensor::uniform(dtype, {step.tokens, columns}, -2, 2, random);
    };
    const Arguments arguments = {
        {"qkv", input(2 * key_heads * keys + heads * values)},
        {"gate", input(heads * values + seed % 5)},
        {"gate_start", int64_t{seed % 5 / 2}},
        {"beta_and_dt", input(2 * heads + seed % 4)},
        {"beta_start", int64_t{seed % 4 / 2}},
        {"position", step.position},
        {"state", state},
        {"key_heads", key_heads},
        {"decay_rates", floats({heads}, 0, pick(random, {0.02, 1.0, 100.0}), random)},
        {"dt_bias", floats({heads}, -1, 1, random)},
        {"norm", floats({values}, -1, 1, random)},
        {"eps", 1e-3}};
    expect_kernels_match_reference("opkiln::_gated_delta", arguments, 3e-5);
  }
}

TEST(SplitGates, MatchesTheReference) {
  Random random(0);
  for (const int64_t rest : {0, 5, 70}) {
    const Tensor projected = Tensor::uniform(any_float(random), {4, 42 + rest}, -1, 1, random);
    expect_kernels_match_reference(
        "opkiln::_split_gates",
        {{"projected", projected}, {"heads", int64_t{3}}, {"head_size", int64_t{7}}}, 0);
  }
}

TEST(SigmoidGate, MatchesTheReference) {
  for (int seed = 0; seed < 9; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    const DType dtype = any_float(random);
    const std::vector<int64_t> shape = {between(random, 0, 70), between(random, 0, 300)};
    const double limit = seed % 3 == 0 ? 120 : 4;
    expect_kernels_match_reference(
        "opkiln::_sigmoid_gate",
        {{"x", Tensor::uniform(dtype, shape, -1, 1, random)},
         {"gates", Tensor::uniform(dtype, shape, -limit, limit, random)}},
        1e-6);
  }
}

}  // namespace
}  // namespace opkiln::testing
