#include "text/codec.h"

#include <stdexcept>

#include "text/unicode.h"

namespace opkiln::text {
namespace {

template <class T>
std::optional<T> unpack(const Codec::ReadConstant& read, const char* method) {
  const std::optional<Numbers> packed = read(method);
  try {
    return packed ? std::optional(T(Tables(*packed))) : std::nullopt;
  } catch (const DamagedTables& error) {
    throw DamagedTables(std::string(method) + " is damaged: " + error.what());
  }
}

}  // namespace

Codec::Codec(const ReadConstant& read)
    : has_python_tokenizer_(read("opkiln_tokenizer_json").has_value()),
      tokenizer_(unpack<Tokenizer>(read, "opkiln_tokenizer")),
      raw_(unpack<Template>(read, "opkiln_raw_template")),
      chat_(unpack<Template>(read, "opkiln_chat_template")) {}

Tokens Codec::encode_raw(std::string_view text, bool /*special*/, int64_t /*limit*/) const {
  return encode(text, raw_);
}

Tokens Codec::encode_chat(const std::vector<Message>& messages, int64_t /*limit*/) const {
  if (messages.size() != 1 || messages[0].role != "user") {
    throw std::runtime_error("the chat template serves only one message, the user's");
  }
  return encode(messages[0].content, chat_);
}

std::string_view Codec::bytes_of(int64_t token) const {
  return tokenizer_ ? tokenizer_->bytes_of(token) : std::string_view();
}

Tokens Codec::encode(std::string_view text, const std::optional<Template>& around) const {
  if (!tokenizer_) {
    throw std::runtime_error(has_python_tokenizer_
                                 ? "the program has a tokenizer that only Python can run"
                                 : "the program has no tokenizer");
  }
  if (!around) throw std::runtime_error("the program has no template for this prompt");
  const std::optional<std::u32string> characters = from_utf8(text);
  if (!characters) throw std::runtime_error("the prompt is not valid UTF-8");
  return around->encode(*characters, *tokenizer_);
}

}  // namespace opkiln::text
