#include "text/bpe.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <queue>
#include <utility>

#include "text/unicode.h"

namespace opkiln::text {

Bpe::Bpe(Tables& tables) {
  const Numbers settings = tables.next_numbers();
  unknown_ = settings[0];
  fuses_unknown_ = settings[1] != 0;
  byte_tokens_ = tables.next_numbers();
  characters_ = tables.next_numbers();
  merges_ = tables.next_numbers();
  for (const Numbers row : tables.next_rows()) whole_words_[row.from(1).characters()] = row[0];
}

std::vector<int32_t> Bpe::encode(const std::u32string& word) const {
  if (const auto whole = whole_words_.find(word); whole != whole_words_.end()) {
    return {whole->second};
  }
  std::vector<int32_t> tokens = spell(word);
  merge(tokens);
  return tokens;
}

// A character is dropped if the vocabulary has no way at all to write it.
std::vector<int32_t> Bpe::spell(const std::u32string& word) const {
  std::vector<int32_t> tokens;
  size_t unknowns = 0;
  const auto add_unknowns = [&] {
    const size_t count = std::exchange(unknowns, 0);
    tokens.insert(tokens.end(), fuses_unknown_ ? std::min<size_t>(count, 1) : count, unknown_);
  };
  for (const char32_t character : word) {
    const Numbers row = characters_.find_row(2, {static_cast<int32_t>(character)});
    if (row.size() > 0) {
      add_unknowns();
      tokens.push_back(row[1]);
    } else if (!spell_in_bytes(character, tokens) && unknown_ != kNoToken) {
      ++unknowns;
    }
  }
  add_unknowns();
  return tokens;
}

bool Bpe::spell_in_bytes(char32_t character, std::vector<int32_t>& tokens) const {
  const std::string bytes = to_utf8({&character, 1});
  const auto token_of = [&](char byte) { return byte_tokens_[static_cast<uint8_t>(byte)]; };
  for (const char byte : bytes) {
    if (token_of(byte) == kNoToken) return false;
  }
  for (const char byte : bytes) tokens.push_back(token_of(byte));
  return true;
}

// SentencePiece's word is the whole text, so pairs wait in a heap instead of being searched for.
void Bpe::merge(std::vector<int32_t>& tokens) const {
  const auto count = static_cast<int32_t>(tokens.size());
  std::vector<int32_t> previous(count);
  std::vector<int32_t> next(count);
  std::iota(previous.begin(), previous.end(), -1);
  std::iota(next.begin(), next.end(), 1);
  const auto rule_at = [&](int32_t left) {
    const bool is_pair = left >= 0 && next[left] < count;
    return is_pair ? merges_.find_row(4, {tokens[left], tokens[next[left]]}) : Numbers();
  };

  using RankAndPlace = std::pair<int32_t, int32_t>;
  std::priority_queue<RankAndPlace, std::vector<RankAndPlace>, std::greater<>> waiting;
  const auto offer = [&](int32_t left) {
    if (const Numbers rule = rule_at(left); rule.size() > 0) waiting.emplace(rule[2], left);
  };
  for (int32_t left = 0; left < count; ++left) offer(left);
  while (!waiting.empty()) {
    const auto [rank, left] = waiting.top();
    waiting.pop();
    const Numbers rule = rule_at(left);
    if (rule.size() == 0 || rule[2] != rank) continue;  // One of the two was merged since.
    const int32_t right = next[left];
    tokens[left] = rule[3];
    tokens[right] = kNoToken;
    next[left] = next[right];
    if (next[left] < count) previous[next[left]] = left;
    offer(previous[left]);
    offer(left);
  }
  tokens.erase(std::remove(tokens.begin(), tokens.end(), kNoToken), tokens.end());
}

}  // namespace opkiln::text
