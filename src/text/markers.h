// The tokens that give a conversation its form, from python/opkiln/_text/markers.py.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

namespace opkiln::text {

class Markers {
 public:
  explicit Markers(Tables tables);

  // Makes `text` unable to spell a marker. An assistant's keeps those that the model may write.
  std::u32string hide(std::u32string_view text, bool is_assistants) const;

  // Adds the markers in `text` to `tokens`, and calls `between` in turn on the text around them,
  // with what was hidden revealed.
  void extract(std::u32string text, Tokens& tokens,
               const std::function<void(const Piece&)>& between) const;

 private:
  // In the order of their tables.
  AddedTokens spellings_;
  Numbers joined_;
  std::vector<Numbers> of_turns_;
};

}  // namespace opkiln::text
