#pragma once

#include <cstdint>
#include <optional>

#include "opkiln/op.h"

namespace opkiln::ops {

// Far more than the longest context takes, and quick to skip.
constexpr int64_t kMaxDraws = int64_t{1} << 26;

struct SampleArgs {
  TensorView logits;
  double temperature = 0;
  double top_p = 1;
  int64_t top_k = 0;
  double min_p = 0;
  int64_t seed = 0;
  int64_t draws = 0;
  std::optional<TensorView> history;
  int64_t prompt_length = 0;
  double repetition_penalty = 1;
  double presence_penalty = 0;
  double frequency_penalty = 0;
  int64_t no_repeat_ngram_size = 0;
  std::optional<TensorView> suppressed;
  TensorView choice;
};

// What one thread works in. An array that its settings don't call for may be empty.
struct SampleScratch {
  float* penalized = nullptr;
  bool* is_counted = nullptr;
  float* weights = nullptr;
  float* block_masses = nullptr;

  // Enough for a vocabulary of `count`.
  Status borrow(Context& context, int64_t count, bool penalizes, bool draws);
};

Status check_settings(const SampleArgs& args);

Status check_history(const SampleArgs& args);

bool has_penalties(const SampleArgs& args);

// The logits less their penalties.
const float* penalize(const SampleArgs& args, const SampleScratch& scratch);

// Fills args.choice. Its token is -1 if the scores hold NaN, or the highest is not finite.
void pick_token(const SampleArgs& args, const SampleScratch& scratch);

}  // namespace opkiln::ops
