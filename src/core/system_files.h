// Reads the small text files of /proc and /sys. One that can't be read is empty.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

namespace opkiln::core {

inline std::vector<std::string> split_fields(std::istream&& text, char separator) {
  std::vector<std::string> fields;
  for (std::string field; std::getline(text, field, separator);) fields.push_back(field);
  return fields;
}

inline std::vector<std::string> split_fields(const std::string& text, char separator) {
  return split_fields(std::istringstream(text), separator);
}

inline std::vector<std::string> read_lines(const std::string& path) {
  return split_fields(std::ifstream(path), '\n');
}

inline std::string read_line(const std::string& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

// The number that `text` starts with, or 0.
inline int64_t leading_number(const std::string& text) {
  return std::strtoll(text.c_str(), nullptr, 10);
}

}  // namespace opkiln::core
