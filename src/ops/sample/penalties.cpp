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

void penalize_answer(const SampleArgs& args, bool* is_counted, float* scores) {
  const Tokens answer(args.history, args.prompt_length);
  for (const int64_t token : answer) is_counted[token] = false;
  for (const int64_t token : answer) {
    const double presence = is_counted[token] ? 0 : args.presence_penalty;
    scores[token] -= static_cast<float>(args.frequency_penalty + presence);
    is_counted[token] = true;
  }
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

Status check_history(const SampleArgs& args) {
  OPKILN_TRY(check_tokens("history", Tokens(args.history), args.logits.size(0)));
  return check_tokens("suppressed", Tokens(args.suppressed), args.logits.size(0));
}

bool has_penalties(const SampleArgs& args) {
  return Tokens(args.history).count + Tokens(args.suppressed).count > 0;
}

const float* penalize(const SampleArgs& args, const SampleScratch& scratch) {
  const auto* logits = args.logits.as<float>();
  if (!has_penalties(args)) return logits;
  const Tokens history(args.history);
  float* changed = scratch.penalized;
  std::copy_n(logits, args.logits.size(0), changed);
  const auto penalty = static_cast<float>(args.repetition_penalty);
  for (const int64_t token : history) {
    changed[token] = logits[token] < 0 ? logits[token] * penalty : logits[token] / penalty;
  }
  penalize_answer(args, scratch.is_counted, changed);
  ban_repeated_ngrams(history, args.no_repeat_ngram_size, changed);
  for (const int64_t token : Tokens(args.suppressed)) changed[token] = -INFINITY;
  return changed;
}

}  // namespace opkiln::ops
