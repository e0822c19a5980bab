// Gives the tokens that the `tokenizers` library gives, from the tables of
// python/opkiln/_text/compile/vocabulary.py, which must outlive it.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "text/bpe.h"
#include "text/steps.h"
#include "text/tables.h"

namespace opkiln::text {

// Tokens that are found in a text before it is cut into words.
class AddedTokens {
 public:
  explicit AddedTokens(Tables& tables);

  // Adds those in `piece` to `tokens`, and calls `between` in turn on the text around them.
  void extract(const Piece& piece, Tokens& tokens, const std::function<void(Piece)>& between) const;

 private:
  struct Entry {
    size_t length;
    int32_t token;  // kNoToken for a marker, which stays text.
    bool takes_space_before;
    bool takes_space_after;
  };

  const Entry* longest_at_start(std::u32string_view text) const;

  std::map<std::u32string, Entry, std::less<>> entries_;
  std::map<char32_t, std::set<size_t, std::greater<>>> lengths_by_first_character_;
};

class Tokenizer {
 public:
  explicit Tokenizer(Tables tables);

  // No text gives a marker, except the one for unknown characters.
  Tokens encode(const Piece& text) const;

  // As in the middle of a text. They may be part of a character; most special tokens have none.
  std::string_view bytes_of(int64_t token) const;

 private:
  void encode_words(Piece normalized, Tokens& tokens) const;

  // In the order of their tables.
  Steps steps_;
  Bpe bpe_;
  AddedTokens before_normalizing_;
  AddedTokens after_normalizing_;
  std::map<int32_t, Numbers> letters_of_special_;
  Numbers text_starts_;
  std::string_view texts_;
};

}  // namespace opkiln::text
