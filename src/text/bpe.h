#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "text/tables.h"

namespace opkiln::text {

using Tokens = std::vector<int64_t>;

inline constexpr int32_t kNoToken = -1;

// Byte-pair encoding of one word.
class Bpe {
 public:
  explicit Bpe(Tables& tables);

  std::vector<int32_t> encode(const std::u32string& word) const;

 private:
  std::vector<int32_t> spell(const std::u32string& word) const;
  bool spell_in_bytes(char32_t character, std::vector<int32_t>& tokens) const;
  void merge(std::vector<int32_t>& tokens) const;

  int32_t unknown_;
  bool fuses_unknown_;
  Numbers byte_tokens_;
  Numbers characters_;  // Sorted rows of a character and its token.
  Numbers merges_;      // Sorted rows of two tokens, their rank and their result.
  std::unordered_map<std::u32string, int32_t> whole_words_;
};

}  // namespace opkiln::text
