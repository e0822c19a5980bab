#pragma once

#include <cstdint>
#include <optional>

#include "opkiln/op.h"

namespace opkiln::ops {

struct SampleRowsArgs {
  TensorView logits;
  TensorView settings;
  std::optional<TensorView> tokens;
  TensorView choices;
};

// The columns of `settings`. The last seven are whole numbers.
enum Column {
  kTemperature,
  kTopP,
  kMinP,
  kRepetitionPenalty,
  kPresencePenalty,
  kFrequencyPenalty,
  kTopK,
  kSeed,
  kNoRepeatNgramSize,
  kPromptLength,
  kDraws,
  kHistoryCount,
  kSuppressedCount,
  kColumns,
};

struct FillTokensArgs {
  TensorView tokens;
  TensorView choices;
};

OPKILN_HOST_DEVICE inline int64_t filled_in(int64_t token, const int64_t* choices, int64_t rows) {
  if (token >= 0) return token;
  const int64_t row = -1 - token;
  return row < rows && choices[2 * row] > 0 ? choices[2 * row] : 0;
}

}  // namespace opkiln::ops
