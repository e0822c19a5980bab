#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "ops/sample/sample.h"

namespace opkiln::ops {
namespace {

struct Tokens {
  const int64_t* data = nullptr;
  int64_t count = 0;

  explicit Tokens(const std::optional<TensorView>& tensor, int64_t first = 0) {
    if (!tensor || first >= tensor->size(0)) return;
    data = tensor->as<int64_t>() + first;
    count = tensor->size(0) - first;
  }

  const int64_t* begin() const { return data; }
  const int64_t* end() const { return data + count; }
};

Status check_tokens(const char* name, Tokens tokens, int64_t vocabulary) {
  for (const int64_t token : tokens) {
    OPKILN_REQUIRE(token >= 0 && token < vocabulary,
                   "%s must hold tokens from 0 to %" PRId64 ", got %" PRId64, name, vocabulary - 1,
                   token);
  }
  return Status::success();
}

Status penalize_answer(const SampleArgs& args, Context& context, float* scores) {
  const Tokens answer(args.history, args.prompt_length);
  bool* is_counted = nullptr;
  OPKILN_TRY(context.scratch(is_counted, args.logits.size(0)));
  for (const int64_t token : answer) is_counted[token] = false;
  for (const int64_t token : answer) {
    const double presence = is_counted[token] ? 0 : args.presence_penalty;
    scores[token] -= static_cast<float>(args.frequency_penalty + presence);
    is_counted[token] = true;
  }
  return Status::success();
}

// Bans each token that has followed the history's last size - 1 tokens before.
void ban_repeated_ngrams(Tokens history, int64_t size, float* scores) {
  for (int64_t first = 0; size > 0 && first <= history.count - size; ++first) {
    if (std::equal(history.end() - (size - 1), history.end(), history.data + first)) {
      scores[history.data[first + size - 1]] = -INFINITY;
    }
  }
}

}  // namespace

Status penalize(const SampleArgs& args, Context& context, const float*& scores) {
  const auto* logits = args.logits.as<float>();
  const int64_t vocabulary = args.logits.size(0);
  const Tokens history(args.history);
  const Tokens suppressed(args.suppressed);
  scores = logits;
  if (history.count + suppressed.count == 0) return Status::success();
  OPKILN_TRY(check_tokens("history", history, vocabulary));
  OPKILN_TRY(check_tokens("suppressed", suppressed, vocabulary));

  float* changed = nullptr;
  OPKILN_TRY(context.scratch(changed, vocabulary));
  std::copy_n(logits, vocabulary, changed);
  const auto penalty = static_cast<float>(args.repetition_penalty);
  for (const int64_t token : history) {
    changed[token] = logits[token] < 0 ? logits[token] * penalty : logits[token] / penalty;
  }
  OPKILN_TRY(penalize_answer(args, context, changed));
  ban_repeated_ngrams(history, args.no_repeat_ngram_size, changed);
  for (const int64_t token : suppressed) changed[token] = -INFINITY;
  scores = changed;
  return Status::success();
}

}  // namespace opkiln::ops
