// Normalizes text and cuts it into words, by the steps of python/opkiln/_text/compile/steps.py.
#pragma once

#include <string>
#include <vector>

#include "text/tables.h"
#include "text/unicode.h"

namespace opkiln::text {

struct Piece {
  std::u32string text;
  bool starts_text;  // Nothing comes before it, not even a special token.
};

class Steps {
 public:
  explicit Steps(Tables& tables);

  std::u32string normalize(std::u32string text) const;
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
