#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "opkiln/text.h"

namespace opkiln::run {

struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct TextOptions {
  std::optional<std::string> prompt;
  std::optional<std::vector<int64_t>> tokens;
  std::optional<std::string> system;
  GenerateOptions generate;
  bool chat = false;
  bool raw = false;
  bool special = false;
  bool json = false;
};

struct Options {
  std::string program;
  std::string method = "forward";
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::vector<std::string> op_libraries;
  int threads = 0;  // 0 is the default.
  int repeat = 1;
  std::optional<bool> mmap;
  bool profile = false;
  bool help = false;
  TextOptions text;
  // Whether any option was given that belongs to only one of the two uses.
  bool asks_for_text = false;
  bool asks_for_tensors = false;
};

Options parse_options(int argc, char** argv);

extern const char* const kUsage;

}  // namespace opkiln::run
