// The C++ codec by itself, for tests/python/text_support.py.
//
//   tokenize FOLDER LIMIT < requests
//
// FOLDER has a file for each constant method. A request is "raw" or "special" and a text, or "chat"
// and each message's role and content. The byte 0xFE ends each of those, and 0xFF the request.
// 0xFF also ends each answer: ids, a newline and their text, or "!" and an error.
#include <filesystem>
#include <fstream>
#include <iostream>
#include <list>
#include <sstream>
#include <stdexcept>

#include "text/codec.h"

namespace opkiln::text {
namespace {

constexpr char kFieldEnd = '\xFE';
constexpr char kEnd = '\xFF';

Tokens encode(const Codec& codec, const std::string& request, int64_t limit) {
  std::istringstream fields(request);
  const auto next = [&] {
    std::string field;
    std::getline(fields, field, kFieldEnd);
    return field;
  };
  if (const std::string kind = next(); kind != "chat") {
    return codec.encode_raw(next(), kind == "special", limit);
  }
  std::vector<Message> messages;
  while (fields.peek() != EOF) messages.push_back({next(), next()});
  return codec.encode_chat(messages, limit);
}

void answer_requests(const std::filesystem::path& folder, int64_t limit) {
  std::list<std::vector<int32_t>> constants;
  const Codec codec([&](const char* method) -> std::optional<Numbers> {
    if (!std::filesystem::exists(folder / method)) return std::nullopt;
    const size_t size = std::filesystem::file_size(folder / method);
    std::vector<int32_t>& words = constants.emplace_back(size / sizeof(int32_t));
    std::ifstream(folder / method, std::ios::binary)
        .read(reinterpret_cast<char*>(words.data()), words.size() * sizeof(int32_t));
    return Numbers(words.data(), words.size());
  });
  for (std::string request; std::getline(std::cin, request, kEnd); std::cout << kEnd) {
    try {
      Utf8Stream stream;
      std::string text;
      for (const int64_t token : encode(codec, request, limit)) {
        std::cout << token << ' ';
        text += stream.push(codec.bytes_of(token));
      }
      std::cout << '\n' << text << stream.finish();
    } catch (const std::runtime_error& error) {
      std::cout << '!' << error.what();
    }
  }
}

}  // namespace
}  // namespace opkiln::text

int main(int argc, char** argv) {
  std::ios::sync_with_stdio(false);
  try {
    if (argc != 3) throw std::runtime_error("usage: tokenize FOLDER LIMIT < requests");
    opkiln::text::answer_requests(argv[1], std::stoll(argv[2]));
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
