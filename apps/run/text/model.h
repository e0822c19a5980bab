#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "program.h"
#include "text/codec.h"

namespace opkiln::run {

using namespace opkiln::text;

// A language model that `opkiln export` wrote. Every failure is a std::runtime_error.
class TextModel {
 public:
  static bool is_one(Program& program);

  explicit TextModel(Program& program);

  int64_t context() const { return context_; }
  int64_t vocabulary_size() const { return vocabulary_size_; }
  bool stops_at(int64_t token) const { return stop_tokens_.count(token) != 0; }

  // Null if the program takes only token ids.
  const Codec* tokenizer() const { return codec_->can_encode() ? &*codec_ : nullptr; }

  // Inside the chat template, if there is one and the prompt is not `raw`.
  Tokens encode(std::string_view prompt, bool raw);

  // The logits after the last token, which last until the next call.
  const float* step(const Tokens& tokens, int64_t position);

 private:
  int64_t read_count(const char* method);
  std::runtime_error damaged(const std::string& what) const;

  Program& program_;
  int64_t context_ = 0;
  int64_t max_tokens_ = 0;
  int64_t vocabulary_size_ = 0;
  std::set<int64_t> stop_tokens_;
  std::optional<Codec> codec_;
};

}  // namespace opkiln::run
