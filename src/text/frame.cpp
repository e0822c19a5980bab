#include "text/frame.h"

#include <utility>

namespace opkiln::text {
namespace {

std::u32string next_text(Tables& tables) {
  std::optional<std::u32string> text = from_utf8(tables.next_bytes());
  if (!text) throw DamagedTables("a template is not valid UTF-8");
  return std::move(*text);
}

}  // namespace

Frame::Frame(Tables tables)
    : ids_before_(tables.next_numbers()),
      ids_after_(tables.next_numbers()),
      text_before_(next_text(tables)),
      text_after_(next_text(tables)) {
  const Numbers flags = tables.next_numbers();
  start_ = flags[0] != 0 ? Start::kNothing : Start::kToken;
  trim_start_ = flags[1] != 0 ? Trim::kSpace : Trim::kNothing;
  trim_end_ = flags[2] != 0 ? Trim::kSpace : Trim::kNothing;
}

Piece Frame::text_around(std::u32string_view prompt) const {
  Piece piece{text_before_, start_};
  piece.text.append(trimmed(prompt, trim_start_, trim_end_)).append(text_after_);
  return piece;
}

}  // namespace opkiln::text
