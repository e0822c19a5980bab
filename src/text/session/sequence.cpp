#include "text/session/sequence.h"

#include <algorithm>

namespace opkiln::text {
namespace {

// The tokens that open an answer, which a template may spell otherwise in an earlier turn.
constexpr int64_t kRewrittenTokens = 16;
// A checkpoint cuts a step in two, which costs about as much as computing this many tokens again.
constexpr int64_t kLeastSaving = 16;

}  // namespace

void Sequence::Checkpoint::move_to(int64_t next) {
  if (next != position) saved = 0;
  position = next;
}

void Sequence::go_back(int64_t wanted) {
  int64_t kept = furthest_ - wanted <= model_.max_rewind() ? wanted : 0;
  const Checkpoint* best = nullptr;
  for (Checkpoint* checkpoint : {&prompt_end_, &fork_}) {
    if (checkpoint->position > wanted) checkpoint->move_to(0);
    checkpoint->saved = std::min(checkpoint->saved, wanted);
    if (checkpoint->saved <= kept) continue;
    kept = checkpoint->saved;
    best = checkpoint;
  }
  if (best != nullptr) {
    model_.restore(best->snapshot);
    furthest_ = best->position + model_.max_rewind();
  }
  if (kept == 0) furthest_ = 0;
  tokens_.resize(kept);
}

void Sequence::expect_prompt(int64_t shared, int64_t prompt_length) {
  if (!model_.has_snapshots()) return;
  if (prompt_end_.position == 0 && shared - length() >= kLeastSaving) fork_.move_to(shared);
  const int64_t end = prompt_length - kRewrittenTokens;
  prompt_end_.move_to(end - length() >= kLeastSaving ? end : length());
}

const float* Sequence::advance(const int64_t* tokens, int64_t count, bool holds) {
  count = std::min(count, model_.max_tokens());
  const auto is_due = [&](const Checkpoint& checkpoint) {
    return checkpoint.position > 0 && checkpoint.saved == 0 &&
           length() + count > checkpoint.position + model_.max_rewind();
  };
  for (const Checkpoint* checkpoint : {&prompt_end_, &fork_}) {
    if (!is_due(*checkpoint) || length() >= checkpoint->position) continue;
    count = checkpoint->position + model_.max_rewind() - length();
  }
  for (Checkpoint* checkpoint : {&prompt_end_, &fork_}) {
    if (!is_due(*checkpoint)) continue;
    model_.save(checkpoint->snapshot);
    checkpoint->saved = length();
  }
  furthest_ = std::max(furthest_, length() + count);  // First, as a step may fail half way.
  const float* logits = model_.step(tokens, count, length(), holds);
  tokens_.insert(tokens_.end(), tokens, tokens + count);
  return logits;
}

}  // namespace opkiln::text
