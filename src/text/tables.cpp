#include "text/tables.h"

#include <algorithm>

namespace opkiln::text {
namespace {

uint32_t adler32(Numbers words) {
  constexpr uint64_t kModulus = 65521;
  constexpr size_t kRun = size_t{1} << 20;  // Bytes, few enough that neither sum overflows.
  const auto* bytes = reinterpret_cast<const uint8_t*>(words.begin());
  const size_t size = words.size() * sizeof(int32_t);
  uint64_t low = 1;
  uint64_t high = 0;
  for (size_t start = 0; start < size; start += kRun) {
    for (size_t at = start; at < std::min(size, start + kRun); ++at) high += low += bytes[at];
    low %= kModulus;
    high %= kModulus;
  }
  return static_cast<uint32_t>(high << 16 | low);
}

}  // namespace

Numbers Numbers::find_row(size_t width, std::initializer_list<int32_t> key) const {
  size_t low = 0;
  for (size_t high = size_ / width; low < high;) {
    const size_t middle = (low + high) / 2;
    const int32_t* row = data_ + middle * width;
    if (std::equal(key.begin(), key.end(), row)) return {row, width};
    if (std::lexicographical_compare(row, row + key.size(), key.begin(), key.end())) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return {};
}

Tables::Tables(Numbers packed) : rest_(packed.from(1)) {
  if (static_cast<uint32_t>(packed[0]) != adler32(rest_)) {
    throw DamagedTables("its checksum is wrong");
  }
}

std::string_view Tables::next_bytes() {
  const size_t size = static_cast<uint32_t>(rest_[0]);
  const Numbers words = rest_.slice(1, (size + 3) / 4);
  rest_ = rest_.from(1 + words.size());
  return {reinterpret_cast<const char*>(words.begin()), size};
}

Numbers Tables::next_numbers() {
  const std::string_view bytes = next_bytes();
  return {reinterpret_cast<const int32_t*>(bytes.data()), bytes.size() / sizeof(int32_t)};
}

std::vector<Numbers> Tables::next_rows() {
  std::vector<Numbers> rows;
  for (Numbers rest = next_numbers(); rest.size() > 0; rest = rest.from(1 + rows.back().size())) {
    rows.push_back(rest.slice(1, rest[0]));
  }
  return rows;
}

}  // namespace opkiln::text
