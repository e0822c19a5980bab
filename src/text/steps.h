// Normalizes text and cuts it into words, by the steps of python/opkiln/_text/compile/steps.py.
#pragma once

#include <string>
#include <vector>

#include "text/tables.h"
#include "text/unicode.h"

namespace opkiln::text {

// What comes before a piece of text, which decides whether SentencePiece adds a space.
enum class Start : uint8_t {
  kNothing,
  kToken,
  kJoinedMarker,  // One that the tokenizer would find after adding that space.
};

struct Piece {
  std::u32string text;
  Start start;

  // The part that starts at `first`.
  Piece part(size_t first, size_t count) const {
    return {text.substr(first, count), first == 0 ? start : Start::kToken};
  }
};

class Steps {
 public:
  explicit Steps(Tables& tables);

  Piece normalize(Piece piece) const;
  std::vector<Piece> words_of(Piece piece) const;

 private:
  void rewrite(Numbers step, Piece& piece) const;
  void split(Numbers step, const Piece& piece, std::vector<Piece>& parts) const;

  // In the order of their tables.
  std::vector<Numbers> classes_;
  Composer compose_;
  std::vector<Numbers> normalizer_;
  std::vector<Numbers> splitter_;
};

}  // namespace opkiln::text
