// A text program's way from text to ids and back. Every failure is a std::runtime_error.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

namespace opkiln::text {

struct Message {
  std::string role;
  std::string content;
};

class Codec {
 public:
  // The words of a constant method, which must outlive the codec; nothing if there is none.
  using ReadConstant = std::function<std::optional<Numbers>(const char* method)>;

  // `read` is not kept. Throws DamagedTables, with the method's name.
  explicit Codec(const ReadConstant& read);

  // False if the program takes only ids. The encoders then throw, and say why.
  bool can_encode() const { return tokenizer_.has_value(); }
  bool has_chat_template() const { return chat_.has_value(); }

  // `limit` is the context. A text that can't possibly fit is refused before it is tokenized.
  // With `special`, control tokens in the text are read as such.
  Tokens encode_raw(std::string_view text, bool special, int64_t limit) const;
  // Up to where the model's answer starts.
  Tokens encode_chat(const std::vector<Message>& messages, int64_t limit) const;

  // They may be part of a character, so pass them through a Utf8Stream.
  std::string_view bytes_of(int64_t token) const;

 private:
  Tokens encode(std::string_view text, const std::optional<Template>& around) const;

  bool has_python_tokenizer_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<Template> raw_;
  std::optional<Template> chat_;
};

}  // namespace opkiln::text
