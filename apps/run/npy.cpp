#include "npy.h"

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string_view>

#include "output.h"
#include "runtimes/executorch/program/value.h"

namespace opkiln::run {
namespace {

namespace fs = std::filesystem;
using executorch_runtime::describe_shape;

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr uint32_t kMaxHeaderBytes = 65535;
constexpr size_t kMaxDimensions = 16;  // ExecuTorch's own limit.

// In the order of DType.
constexpr std::string_view kTypeCodes[] = {"f4", "f2", "V2", "f8", "i1",
                                           "u1", "i2", "i4", "i8", "b1"};

struct Header {
  DType dtype = DType::kFloat32;
  bool big_endian = false;
  bool column_major = false;
  std::vector<int64_t> shape;
};

// The header is a Python dict. This gives the text from a key's value on.
std::string_view value_of(std::string_view header, const std::string& key) {
  const size_t colon = header.find(':', header.find(key));
  const size_t start =
      colon == std::string_view::npos ? colon : header.find_first_not_of(' ', colon + 1);
  if (start == std::string_view::npos) throw std::runtime_error("its header has no " + key);
  return header.substr(start);
}

std::vector<int64_t> parse_shape(std::string_view text) {
  const size_t close = text.find(')');
  if (text[0] != '(' || close == std::string_view::npos) {
    throw std::runtime_error("its shape is malformed");
  }
  std::vector<int64_t> shape;
  for (size_t at = 1; (at = text.find_first_not_of(", ", at)) < close;) {
    int64_t size = 0;
    const auto [end, error] = std::from_chars(text.data() + at, text.data() + close, size);
    if (error != std::errc() || size < 0 || shape.size() == kMaxDimensions) {
      throw std::runtime_error("its shape is malformed or has more than 16 dimensions");
    }
    shape.push_back(size);
    at = static_cast<size_t>(end - text.data());
  }
  return shape;
}

Header read_header(std::istream& file) {
  char lead[8] = {};
  file.read(lead, sizeof(lead));
  if (std::string_view(lead, kMagic.size()) != kMagic || lead[6] < 1 || lead[6] > 3) {
    throw std::runtime_error("it is not a .npy file");
  }
  uint32_t length = 0;
  file.read(reinterpret_cast<char*>(&length), lead[6] == 1 ? 2 : 4);
  std::string text(std::min(length, kMaxHeaderBytes), ' ');
  if (length > kMaxHeaderBytes || !file.read(text.data(), length)) {
    throw std::runtime_error("its header is truncated or too long");
  }
  std::string_view descr = value_of(text, "descr").substr(1);
  descr = descr.substr(0, descr.find_first_of("'\""));
  const auto* code = std::find(std::begin(kTypeCodes), std::end(kTypeCodes),
                               descr.substr(std::min<size_t>(descr.size(), 1)));
  if (code == std::end(kTypeCodes)) {
    throw std::runtime_error("its dtype " + std::string(descr.substr(0, 16)) + " is not supported");
  }
  return {static_cast<DType>(code - std::begin(kTypeCodes)), descr[0] == '>',
          value_of(text, "fortran_order")[0] == 'T', parse_shape(value_of(text, "shape"))};
}

std::vector<char> to_row_major(const Array& array) {
  const int64_t element = size_of(array.dtype);
  const auto count = static_cast<int64_t>(array.bytes.size()) / element;
  std::vector<char> bytes(array.bytes.size());
  for (int64_t source = 0; source < count; ++source) {
    int64_t rest = source;
    int64_t target = 0;
    for (const int64_t size : array.shape) {
      target = target * size + rest % size;
      rest /= size;
    }
    std::memcpy(&bytes[target * element], &array.bytes[source * element], element);
  }
  return bytes;
}

Array read_array(const std::string& path) {
  const auto file_bytes = static_cast<int64_t>(fs::file_size(path));
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error(std::strerror(errno));
  const Header header = read_header(file);
  const int64_t element = size_of(header.dtype);
  int64_t bytes = element;
  bool overflowed = false;
  for (const int64_t size : header.shape) overflowed |= __builtin_mul_overflow(bytes, size, &bytes);
  // Checked against the file before anything is allocated.
  if (overflowed || bytes > file_bytes - file.tellg()) {
    throw std::runtime_error("it is too short for its shape " + describe_shape(header.shape));
  }
  Array array{header.dtype, header.shape, std::vector<char>(bytes)};
  if (!file.read(array.bytes.data(), bytes)) throw std::runtime_error("reading it failed");
  for (int64_t at = 0; header.big_endian && at < bytes; at += element) {
    std::reverse(array.bytes.begin() + at, array.bytes.begin() + at + element);
  }
  if (header.column_major) array.bytes = to_row_major(array);
  return array;
}

std::string make_header(DType dtype, const std::vector<int64_t>& shape) {
  std::string text = "{'descr': '<" + std::string(kTypeCodes[static_cast<int>(dtype)]) +
                     "', 'fortran_order': False, 'shape': (";
  for (const int64_t size : shape) text += std::to_string(size) + ", ";
  text += "), }";
  // The format wants the data to start at a multiple of 64.
  text.append(63 - (kMagic.size() + 4 + text.size()) % 64, ' ').push_back('\n');
  return std::string(kMagic) + '\1' + '\0' + static_cast<char>(text.size() % 256) +
         static_cast<char>(text.size() / 256) + text;
}

}  // namespace

Array read_npy(const std::string& path) {
  try {
    return read_array(path);
  } catch (const fs::filesystem_error& error) {
    throw std::runtime_error("can't read " + path + ": " + error.code().message());
  } catch (const std::runtime_error& error) {
    throw std::runtime_error("can't read " + path + ": " + error.what());
  }
}

void write_npy(const std::string& path, DType dtype, const std::vector<int64_t>& shape,
               const void* data) {
  if (dtype == DType::kOther) throw std::runtime_error(path + ": .npy has no such dtype");
  int64_t bytes = size_of(dtype);
  for (const int64_t size : shape) bytes *= size;
  write_output(path, {make_header(dtype, shape),
                      {static_cast<const char*>(data), static_cast<size_t>(bytes)}});
}

}  // namespace opkiln::run
