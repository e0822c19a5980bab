// A text program's way from text to ids and back. Every failure is a std::runtime_error.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat.h"
#include "text/frame.h"
#include "text/markers.h"
#include "text/tokenizer.h"

namespace opkiln::text {

class Codec {
 public:
  // The words of a constant method, which must outlive the codec; nothing if there is none.
  using ReadConstant = std::function<std::optional<Numbers>(const char* method)>;

  // `read` is not kept. Throws DamagedTables, with the method's name.
  explicit Codec(const ReadConstant& read);

  // False if the program takes only ids. The encoders then throw, and say why.
  bool can_encode() const { return tokenizer_.has_value(); }
  bool has_chat_template() const { return chat_ || one_message_; }

  // `limit` is the context. A text that is far too long is refused early, and the caller
  // still checks the number of ids. Only with `special` can the text hold markers.
  Tokens encode_raw(std::string_view text, bool special, int64_t limit) const;
  // Up to where the model's answer starts.
  Tokens encode_chat(const std::vector<Message>& messages, int64_t limit) const;

  // They may be part of a character, so pass them through a Utf8Stream.
  std::string_view bytes_of(int64_t token) const;

 private:
  void check_can_encode(size_t bytes, int64_t limit) const;
  Tokens encode_framed(std::string_view text, const Frame& frame, int64_t limit) const;
  Tokens encode_marked(std::u32string text, int64_t limit) const;
  void append_plain(const Piece& piece, int64_t limit, Tokens& tokens) const;

  bool has_python_tokenizer_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<Frame> raw_;
  std::optional<Markers> markers_;
  std::optional<Chat> chat_;
  std::optional<Frame> one_message_;  // Text format 1 has this in place of the last two.
};

}  // namespace opkiln::text
