#include "text/steps.h"

#include <algorithm>
#include <utility>

#include "text/pattern.h"

namespace opkiln::text {
namespace {

enum Op : uint8_t { kCompose, kPrepend, kEnsurePrefix, kReplace, kSplit, kToBytes };
enum Behavior : uint8_t { kRemoved, kIsolated, kMergedWithPrevious, kMergedWithNext, kContiguous };

// Whether two neighbouring parts, each a delimiter or not, make one piece.
bool stay_together(int behavior, bool left_is_delimiter, bool right_is_delimiter) {
  if (left_is_delimiter == right_is_delimiter) return behavior == kContiguous;
  return behavior == (right_is_delimiter ? kMergedWithPrevious : kMergedWithNext);
}

std::u32string replaced(std::u32string_view text, std::u32string_view old_text,
                        std::u32string_view new_text) {
  if (old_text.empty()) throw DamagedTables("a step replaces nothing");
  std::u32string result;
  for (size_t at = 0; (at = text.find(old_text)) != std::u32string_view::npos;) {
    result.append(text.substr(0, at)).append(new_text);
    text.remove_prefix(at + old_text.size());
  }
  return result.append(text);
}

}  // namespace

Steps::Steps(Tables& tables)
    : classes_(tables.next_rows()),
      compose_(tables),
      normalizer_(tables.next_rows()),
      splitter_(tables.next_rows()) {}

Piece Steps::normalize(Piece piece) const {
  for (const Numbers step : normalizer_) rewrite(step, piece);
  return piece;
}

std::vector<Piece> Steps::words_of(Piece piece) const {
  std::vector<Piece> pieces;
  pieces.push_back(std::move(piece));
  for (const Numbers step : splitter_) {
    if (step[0] == kSplit) {
      for (const Piece& whole : std::exchange(pieces, {})) split(step, whole, pieces);
    } else {
      for (Piece& each : pieces) rewrite(step, each);
    }
  }
  return pieces;
}

void Steps::rewrite(Numbers step, Piece& piece) const {
  std::u32string& text = piece.text;
  if (text.empty()) return;
  switch (step[0]) {
    case kCompose:
      text = compose_(text);
      break;
    case kPrepend:
      if (piece.start != Start::kJoinedMarker) text.insert(0, step.from(1).characters());
      break;
    case kEnsurePrefix: {
      const auto prefix = static_cast<char32_t>(step[1]);
      const bool is_due = piece.start == Start::kNothing || step[2] == 0;
      if (text[0] != prefix && is_due) text.insert(0, 1, prefix);
      break;
    }
    case kReplace: {
      const Numbers old_text = step.slice(2, step[1]);
      text = replaced(text, old_text.characters(), step.from(2 + old_text.size()).characters());
      break;
    }
    case kToBytes:
      for (const char byte : to_utf8(std::exchange(text, {}))) {
        text += static_cast<char32_t>(step[1 + static_cast<uint8_t>(byte)]);
      }
      break;
    default:
      throw DamagedTables("a step is unknown");
  }
}

void Steps::split(Numbers step, const Piece& piece, std::vector<Piece>& parts) const {
  const int behavior = step[1];
  const bool inverts = step[2] != 0;
  const Pattern pattern(step.from(3), classes_);
  const std::u32string_view text = piece.text;

  size_t done = 0;
  bool last_is_delimiter = false;
  const auto take_up_to = [&](size_t end, bool is_match) {
    if (end == done) return;
    const bool is_delimiter = is_match != inverts;
    if (done > 0 && stay_together(behavior, last_is_delimiter, is_delimiter)) {
      parts.back().text += text.substr(done, end - done);
    } else if (!is_delimiter || behavior != kRemoved) {
      parts.push_back(piece.part(done, end - done));
    }
    last_is_delimiter = is_delimiter;
    done = end;
  };
  for (size_t at = 0; at < text.size(); at = std::max(at + 1, done)) {
    if (const size_t length = pattern.match(text.substr(at))) {
      take_up_to(at, false);
      take_up_to(at + length, true);
    }
  }
  take_up_to(text.size(), false);
}

}  // namespace opkiln::text
