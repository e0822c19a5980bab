#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "text/tables.h"

namespace opkiln::text {

// Nothing if the bytes are not valid UTF-8.
std::optional<std::u32string> from_utf8(std::string_view bytes);
// The same, but throws.
std::u32string prompt_from_utf8(std::string_view bytes);
std::string to_utf8(std::u32string_view text);

bool is_white_space(char32_t character);

// What a template strips from one end of a text.
enum class Trim : uint8_t { kNothing, kNewlines, kSpace };
std::u32string_view trimmed(std::u32string_view text, Trim start, Trim end);

// Gives out text as bytes come, but never part of a character. Invalid bytes become U+FFFD.
class Utf8Stream {
 public:
  std::string push(std::string_view bytes);
  std::string finish();

 private:
  std::string held_;
};

// Normalization Form C.
class Composer {
 public:
  explicit Composer(Tables& tables);

  std::u32string operator()(std::u32string_view text) const;

 private:
  int rank(char32_t character) const;
  std::u32string decompose(std::u32string_view text) const;
  std::optional<char32_t> join(char32_t first, char32_t second) const;

  std::map<char32_t, int> ranks_;
  std::map<char32_t, Numbers> parts_;
  std::map<std::pair<char32_t, char32_t>, char32_t> pairs_;
};

}  // namespace opkiln::text
