#include "text/markers.h"

#include <algorithm>
#include <utility>

#include "text/unicode.h"

namespace opkiln::text {
namespace {

constexpr char32_t kHidden = 1U << 30;  // A bit that no character has.

}  // namespace

Markers::Markers(Tables tables)
    : spellings_(tables), joined_(tables.next_numbers()), of_turns_(tables.next_rows()) {}

// White space stays as it is, since a marker may swallow it.
std::u32string Markers::hide(std::u32string_view text, bool is_assistants) const {
  std::u32string hidden(text);
  const auto hide_part = [&](size_t first, size_t count) {
    for (size_t at = first; at < first + count; ++at) {
      if (!is_white_space(text[at])) hidden[at] |= kHidden;
    }
  };
  if (!is_assistants) {
    hide_part(0, text.size());
    return hidden;
  }
  for (const Numbers row : of_turns_) {
    const std::u32string marker = row.characters();
    for (size_t at = 0; (at = text.find(marker, at)) != std::u32string_view::npos; ++at) {
      hide_part(at, marker.size());
    }
  }
  return hidden;
}

void Markers::extract(std::u32string text, Tokens& tokens,
                      const std::function<void(const Piece&)>& between) const {
  spellings_.extract({std::move(text), Start::kNothing}, tokens, [&](Piece piece) {
    for (char32_t& character : piece.text) character &= ~kHidden;
    if (!tokens.empty() && std::binary_search(joined_.begin(), joined_.end(), tokens.back())) {
      piece.start = Start::kJoinedMarker;
    }
    between(piece);
  });
}

}  // namespace opkiln::text
