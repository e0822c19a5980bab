#pragma once

#include <optional>
#include <string>
#include <vector>

#include "profiler.h"
#include "text/bpe.h"

namespace opkiln::run {

using namespace opkiln::text;

// Prefill ends with the first new token. Each later one, or a stop token, is a decode step.
struct Generation {
  Tokens prompt;
  Tokens tokens;
  std::optional<std::string> text;
  std::string stop_reason;  // "stop", "length" or "context".
  double load_seconds = 0;
  double prefill_seconds = 0;
  double decode_seconds = 0;
  int64_t decode_steps = 0;
  std::vector<OpTime> prefill_ops;
  std::vector<OpTime> decode_ops;
};

// Both are as `opkiln generate` prints them.
std::string as_json(const Generation& result);
std::string as_summary(const Generation& result);

}  // namespace opkiln::run
