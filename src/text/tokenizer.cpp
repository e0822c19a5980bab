#include "text/tokenizer.h"

#include <algorithm>
#include <utility>

#include "text/unicode.h"

namespace opkiln::text {

AddedTokens::AddedTokens(Tables& tables) {
  for (const Numbers row : tables.next_rows()) {
    const Numbers text = row.from(3);
    if (text.size() == 0) continue;
    entries_.emplace(text.characters(), Entry{text.size(), row[0], row[1] != 0, row[2] != 0});
    lengths_by_first_character_[text[0]].insert(text.size());
  }
}

const AddedTokens::Entry* AddedTokens::longest_at_start(std::u32string_view text) const {
  const auto lengths = lengths_by_first_character_.find(text[0]);
  if (lengths == lengths_by_first_character_.end()) return nullptr;
  for (const size_t length : lengths->second) {
    const auto found = entries_.find(text.substr(0, length));
    if (found != entries_.end()) return &found->second;
  }
  return nullptr;
}

void AddedTokens::extract(const Piece& piece, Tokens& tokens,
                          const std::function<void(Piece)>& between) const {
  const std::u32string_view text = piece.text;
  size_t done = 0;
  const auto pass_on = [&](size_t end) {
    if (end > done) between(piece.part(done, end - done));
  };
  for (size_t at = 0; at < text.size();) {
    const Entry* entry = longest_at_start(text.substr(at));
    size_t start = std::exchange(at, at + (entry != nullptr ? entry->length : 1));
    if (entry == nullptr || entry->token == kNoToken) continue;
    while (entry->takes_space_before && start > done && is_white_space(text[start - 1])) --start;
    pass_on(start);
    tokens.push_back(entry->token);
    done = at;
    while (entry->takes_space_after && done < text.size() && is_white_space(text[done])) ++done;
  }
  pass_on(text.size());
}

Tokenizer::Tokenizer(Tables tables)
    : steps_(tables), bpe_(tables), before_normalizing_(tables), after_normalizing_(tables) {
  for (const Numbers row : tables.next_rows()) letters_of_special_[row[0]] = row.from(1);
  text_starts_ = tables.next_numbers();
  texts_ = tables.next_bytes();
}

Tokens Tokenizer::encode(const Piece& text) const {
  Tokens tokens;
  before_normalizing_.extract(text, tokens, [&](Piece piece) {
    after_normalizing_.extract(steps_.normalize(std::move(piece)), tokens,
                               [&](Piece rest) { encode_words(std::move(rest), tokens); });
  });
  return tokens;
}

void Tokenizer::encode_words(Piece normalized, Tokens& tokens) const {
  for (const Piece& word : steps_.words_of(std::move(normalized))) {
    for (const int32_t token : bpe_.encode(word.text)) {
      // A vocabulary's own merges can spell a marker.
      const auto special = letters_of_special_.find(token);
      if (special == letters_of_special_.end()) {
        tokens.push_back(token);
      } else {
        tokens.insert(tokens.end(), special->second.begin(), special->second.end());
      }
    }
  }
}

std::string_view Tokenizer::bytes_of(int64_t token) const {
  // Models often have more rows than their tokenizer has tokens.
  if (token < 0 || token + 1 >= static_cast<int64_t>(text_starts_.size())) return {};
  const size_t start = text_starts_[token];
  const size_t end = text_starts_[token + 1];
  if (start > end || end > texts_.size()) throw DamagedTables("a token's text is missing");
  return texts_.substr(start, end - start);
}

}  // namespace opkiln::text
