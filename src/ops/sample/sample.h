#pragma once

#include <cstdint>
#include <optional>

#include "opkiln/op.h"

namespace opkiln::ops {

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

// Points `scores` at the logits less their penalties.
Status penalize(const SampleArgs& args, Context& context, const float*& scores);

}  // namespace opkiln::ops
