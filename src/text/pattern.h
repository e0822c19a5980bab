// Runs the regular expressions that python/opkiln/_text/compile/patterns.py compiles.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "text/tables.h"

namespace opkiln::text {

class Pattern {
 public:
  Pattern(Numbers code, const std::vector<Numbers>& classes);

  // The length of the match at the start of `text`, or 0 if there is none.
  size_t match(std::u32string_view text) const { return run(0, text, 0).value_or(0); }

 private:
  std::optional<size_t> run(size_t place, std::u32string_view text, size_t at) const;
  bool is_in_class(size_t index, char32_t character) const;

  Numbers code_;
  const std::vector<Numbers>& classes_;
};

}  // namespace opkiln::text
