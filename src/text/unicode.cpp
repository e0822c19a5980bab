#include "text/unicode.h"

#include <algorithm>

namespace opkiln::text {
namespace {

constexpr const char* kReplacement = "\xEF\xBF\xBD";

struct Decoded {
  enum { kWhole, kCutShort, kInvalid } state;
  size_t length;
  char32_t character;
};

Decoded first_character(std::string_view bytes) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {Decoded::kWhole, 1, lead};
  if (lead < 0xC2 || lead > 0xF4) return {Decoded::kInvalid, 1, 0};
  const size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and what lies past U+10FFFF.
  int low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  int high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  char32_t character = lead & (0x7F >> length);
  for (size_t at = 1; at < length; ++at, low = 0x80, high = 0xBF) {
    if (at == bytes.size()) return {Decoded::kCutShort, at, 0};
    const auto byte = static_cast<uint8_t>(bytes[at]);
    if (byte < low || byte > high) return {Decoded::kInvalid, at, 0};
    character = character << 6 | (byte & 0x3F);
  }
  return {Decoded::kWhole, length, character};
}

// Hangul syllables are numbered by their lead, their vowel and their tail, which may be absent.
std::optional<char32_t> join_hangul(char32_t first, char32_t second) {
  constexpr char32_t kSyllable = 0xAC00, kLead = 0x1100, kVowel = 0x1161, kNoTail = 0x11A7;
  constexpr char32_t kLeads = 19, kVowels = 21, kTails = 28;
  if (first - kLead < kLeads && second - kVowel < kVowels) {
    return kSyllable + ((first - kLead) * kVowels + second - kVowel) * kTails;
  }
  const char32_t syllable = first - kSyllable;
  const bool is_open = syllable < kLeads * kVowels * kTails && syllable % kTails == 0;
  if (is_open && second > kNoTail && second < kNoTail + kTails) return first + second - kNoTail;
  return std::nullopt;
}

}  // namespace

std::optional<std::u32string> from_utf8(std::string_view bytes) {
  std::u32string text;
  text.reserve(bytes.size());
  while (!bytes.empty()) {
    const Decoded next = first_character(bytes);
    if (next.state != Decoded::kWhole) return std::nullopt;
    text += next.character;
    bytes.remove_prefix(next.length);
  }
  return text;
}

std::u32string prompt_from_utf8(std::string_view bytes) {
  std::optional<std::u32string> text = from_utf8(bytes);
  if (!text) throw std::runtime_error("the prompt is not valid UTF-8");
  return std::move(*text);
}

std::string to_utf8(std::u32string_view text) {
  std::string bytes;
  for (const char32_t character : text) {
    int more = character < 0x80 ? 0 : character < 0x800 ? 1 : character < 0x10000 ? 2 : 3;
    bytes += static_cast<char>((more == 0 ? 0 : 0xFF80 >> more) | character >> 6 * more);
    while (more-- > 0) bytes += static_cast<char>(0x80 | (character >> 6 * more & 0x3F));
  }
  return bytes;
}

bool is_white_space(char32_t character) {
  if (character < 0x80) return character == ' ' || (character >= '\t' && character <= '\r');
  constexpr std::u32string_view kOthers = U"\x85\xA0\x1680\x2028\x2029\x202F\x205F\x3000";
  return (character >= 0x2000 && character <= 0x200A) ||
         kOthers.find(character) != std::u32string_view::npos;
}

std::u32string_view trimmed(std::u32string_view text, Trim start, Trim end) {
  const auto is_trimmed = [](char32_t character, Trim trim) {
    if (trim != Trim::kSpace) return trim == Trim::kNewlines && character == '\n';
    // Python also counts ASCII's four separators as space.
    return is_white_space(character) || (character >= 0x1C && character <= 0x1F);
  };
  while (!text.empty() && is_trimmed(text.front(), start)) text.remove_prefix(1);
  while (!text.empty() && is_trimmed(text.back(), end)) text.remove_suffix(1);
  return text;
}

std::string Utf8Stream::push(std::string_view bytes) {
  held_ += bytes;
  std::string text;
  std::string_view rest = held_;
  while (!rest.empty()) {
    const Decoded next = first_character(rest);
    if (next.state == Decoded::kCutShort) break;
    text += next.state == Decoded::kWhole ? rest.substr(0, next.length) : kReplacement;
    rest.remove_prefix(next.length);
  }
  held_.erase(0, held_.size() - rest.size());
  return text;
}

std::string Utf8Stream::finish() { return std::exchange(held_, {}).empty() ? "" : kReplacement; }

Composer::Composer(Tables& tables) {
  for (const Numbers row : tables.next_rows()) ranks_[row[0]] = row[1];
  for (const Numbers row : tables.next_rows()) parts_[row[0]] = row.from(1);
  for (const Numbers row : tables.next_rows()) pairs_[{row[0], row[1]}] = row[2];
}

std::u32string Composer::operator()(std::u32string_view text) const {
  std::u32string composed;
  std::optional<size_t> base;  // The last character that is not a mark.
  for (const char32_t character : decompose(text)) {
    const bool reaches_base =
        base && (*base + 1 == composed.size() || rank(composed.back()) < rank(character));
    if (const auto joined = reaches_base ? join(composed[*base], character) : std::nullopt) {
      composed[*base] = *joined;
      continue;
    }
    if (rank(character) == 0) base = composed.size();
    composed += character;
  }
  return composed;
}

int Composer::rank(char32_t character) const {
  const auto found = ranks_.find(character);
  return found == ranks_.end() ? 0 : found->second;
}

// Hangul is left whole, since it would only be put together again.
std::u32string Composer::decompose(std::u32string_view text) const {
  std::u32string parts;
  for (const char32_t character : text) {
    const auto found = parts_.find(character);
    parts += found == parts_.end() ? std::u32string(1, character) : found->second.characters();
  }
  const auto is_mark = [&](char32_t character) { return rank(character) != 0; };
  for (auto end = parts.begin(); end != parts.end();) {
    const auto marks = std::find_if(end, parts.end(), is_mark);
    end = std::find_if_not(marks, parts.end(), is_mark);
    std::stable_sort(marks, end, [&](char32_t a, char32_t b) { return rank(a) < rank(b); });
  }
  return parts;
}

std::optional<char32_t> Composer::join(char32_t first, char32_t second) const {
  const auto found = pairs_.find({first, second});
  return found == pairs_.end() ? join_hangul(first, second) : found->second;
}

}  // namespace opkiln::text
