#include "text/codec.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "text/unicode.h"

namespace opkiln::text {
namespace {

constexpr size_t kMaxPromptBytes = size_t{1} << 24;
// codec.py and encoder.py in python/opkiln/_text give the reasons for these.
constexpr int64_t kFreeBytes = int64_t{1} << 20;
constexpr int64_t kBytesPerToken = 32;
constexpr size_t kChunk = size_t{1} << 14;
constexpr int64_t kLongToken = 8;
constexpr int64_t kMargin = int64_t{1} << 12;

template <class T>
std::optional<T> unpack(const Codec::ReadConstant& read, const char* method) {
  const std::optional<Numbers> packed = read(method);
  try {
    return packed ? std::optional(T(Tables(*packed))) : std::nullopt;
  } catch (const DamagedTables& error) {
    throw DamagedTables(std::string(method) + " is damaged: " + error.what());
  }
}

void check_fits(size_t count, int64_t limit) {
  if (static_cast<int64_t>(count) - kMargin <= limit) return;
  throw std::runtime_error("the prompt has over " + std::to_string(limit) +
                           " tokens, but the context limit is " + std::to_string(limit));
}

}  // namespace

Codec::Codec(const ReadConstant& read)
    : has_python_tokenizer_(read("opkiln_tokenizer_json").has_value()),
      tokenizer_(unpack<Tokenizer>(read, "opkiln_tokenizer")),
      raw_(unpack<Frame>(read, "opkiln_raw_template")),
      markers_(unpack<Markers>(read, "opkiln_markers")),
      chat_(unpack<Chat>(read, "opkiln_chat_pieces")),
      one_message_(unpack<Frame>(read, "opkiln_chat_template")) {
  if (tokenizer_ && !raw_) throw DamagedTables("opkiln_raw_template is missing");
  if (chat_ && !markers_) throw DamagedTables("opkiln_markers is missing");
}

Tokens Codec::encode_raw(std::string_view text, bool special, int64_t limit) const {
  check_can_encode(text.size(), limit);
  if (!special) return encode_framed(text, *raw_, limit);
  if (!markers_) {
    throw std::runtime_error("this program can't read control tokens; export the model again");
  }
  Tokens tokens = encode_marked(prompt_from_utf8(text), limit);
  const Numbers start = raw_->ids_before();
  if (std::mismatch(start.begin(), start.end(), tokens.begin(), tokens.end()).first !=
      start.end()) {
    tokens.insert(tokens.begin(), start.begin(), start.end());
  }
  tokens.insert(tokens.end(), raw_->ids_after().begin(), raw_->ids_after().end());
  return tokens;
}

Tokens Codec::encode_chat(const std::vector<Message>& messages, int64_t limit) const {
  size_t bytes = 0;
  for (const Message& message : messages) bytes += message.content.size();
  check_can_encode(bytes, limit);
  check_fits(messages.size(), limit);
  if (messages.empty()) throw std::runtime_error("the conversation has no message");
  if (chat_ && markers_) return encode_marked(chat_->render(messages, *markers_), limit);
  if (!one_message_) {
    throw std::runtime_error("the model has no chat template, so it can only continue a raw text");
  }
  if (messages.size() != 1 || messages[0].role != "user") {
    throw std::runtime_error(
        "this program takes one user message; for a conversation, export the model again");
  }
  return encode_framed(messages[0].content, *one_message_, limit);
}

std::string_view Codec::bytes_of(int64_t token) const {
  return tokenizer_ ? tokenizer_->bytes_of(token) : std::string_view();
}

void Codec::check_can_encode(size_t bytes, int64_t limit) const {
  if (!tokenizer_) {
    throw std::runtime_error(has_python_tokenizer_
                                 ? "the program has a tokenizer that only Python can run"
                                 : "the program has no tokenizer");
  }
  if (bytes > kMaxPromptBytes) {
    throw std::runtime_error("the prompt must be at most " + std::to_string(kMaxPromptBytes) +
                             " bytes");
  }
  // The second test comes after the first, so it can't overflow.
  if (const auto size = static_cast<int64_t>(bytes);
      size > limit && size > kFreeBytes + (kBytesPerToken * limit)) {
    throw std::runtime_error("the prompt has " + std::to_string(size) +
                             " bytes, but the context limit is " + std::to_string(limit) +
                             " tokens");
  }
}

Tokens Codec::encode_framed(std::string_view text, const Frame& frame, int64_t limit) const {
  Tokens tokens(frame.ids_before().begin(), frame.ids_before().end());
  append_plain(frame.text_around(prompt_from_utf8(text)), limit, tokens);
  tokens.insert(tokens.end(), frame.ids_after().begin(), frame.ids_after().end());
  return tokens;
}

Tokens Codec::encode_marked(std::u32string text, int64_t limit) const {
  Tokens tokens;
  markers_->extract(std::move(text), tokens,
                    [&](const Piece& piece) { append_plain(piece, limit, tokens); });
  check_fits(tokens.size(), limit);
  return tokens;
}

// A long text is first counted a chunk at a time, so that one that can't fit is refused early.
void Codec::append_plain(const Piece& piece, int64_t limit, Tokens& tokens) const {
  size_t count = tokens.size();
  check_fits(count, limit);
  const size_t size = piece.text.size();
  if (size > kChunk && static_cast<int64_t>(size) / kLongToken > limit) {
    for (size_t at = 0; at < size; at += kChunk) {
      check_fits(count += tokenizer_->encode(piece.part(at, kChunk)).size(), limit);
    }
  }
  const Tokens more = tokenizer_->encode(piece);
  tokens.insert(tokens.end(), more.begin(), more.end());
}

}  // namespace opkiln::text
