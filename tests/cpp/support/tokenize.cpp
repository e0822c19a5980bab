// opkiln-run's tokenizer by itself, for tests/python/test_tokenizer.py.
//
//   tokenize TOKENIZER_TABLES TEMPLATE_TABLES < prompts
//
// Each prompt ends with the byte 0xFF. So does each answer: its ids, a newline, and their text.
#include <filesystem>
#include <fstream>
#include <iostream>
#include <stdexcept>

#include "text/tokenizer.h"

namespace opkiln::text {
namespace {

constexpr char kEnd = '\xFF';

std::vector<int32_t> read_words(const char* path) {
  std::vector<int32_t> words(std::filesystem::file_size(path) / sizeof(int32_t));
  std::ifstream(path, std::ios::binary)
      .read(reinterpret_cast<char*>(words.data()), words.size() * sizeof(int32_t));
  return words;
}

void answer_prompts(const char* tokenizer_path, const char* template_path) {
  const std::vector<int32_t> vocabulary = read_words(tokenizer_path);
  const std::vector<int32_t> surroundings = read_words(template_path);
  const Tokenizer tokenizer(Tables({vocabulary.data(), vocabulary.size()}));
  const Template around(Tables({surroundings.data(), surroundings.size()}));
  for (std::string prompt; std::getline(std::cin, prompt, kEnd);) {
    const std::optional<std::u32string> characters = from_utf8(prompt);
    if (!characters) throw std::runtime_error("a prompt is not valid UTF-8");
    Utf8Stream stream;
    std::string text;
    for (const int64_t token : around.encode(*characters, tokenizer)) {
      std::cout << token << ' ';
      text += stream.push(tokenizer.bytes_of(token));
    }
    std::cout << '\n' << text << stream.finish() << kEnd;
  }
}

}  // namespace
}  // namespace opkiln::text

int main(int argc, char** argv) {
  try {
    if (argc != 3) throw std::runtime_error("usage: tokenize TOKENIZER TEMPLATE < prompts");
    opkiln::text::answer_prompts(argv[1], argv[2]);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
