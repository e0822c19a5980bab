// Reads a FlatBuffer that may be damaged. ExecuTorch's wheel has no FlatBuffers headers.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

namespace opkiln::executorch_runtime {

// A read outside the buffer gives zero and marks the buffer as damaged. A field is named by its
// number in the schema, where a union takes two: its type, then its table.
class FlatBuffer {
 public:
  using Table = uint64_t;  // Its offset. Zero is an absent table, all of whose fields are absent.

  explicit FlatBuffer(std::string_view bytes) : bytes_(bytes) {}

  bool damaged() const { return damaged_; }
  Table root() { return follow(0); }

  template <class T>
  T read(uint64_t at) {
    T value = 0;
    if (holds(at, sizeof(T))) std::memcpy(&value, bytes_.data() + at, sizeof(T));
    return value;
  }

  template <class T>
  T number(Table table, int field) {
    const uint64_t at = locate(table, field);
    return at == 0 ? 0 : read<T>(at);
  }

  // A table, a vector or a string.
  Table child(Table table, int field) {
    const uint64_t at = locate(table, field);
    return at == 0 ? 0 : follow(at);
  }

  std::string_view bytes(Table table, int field, uint64_t element_size = 1) {
    const uint64_t vector = child(table, field);
    const uint64_t size = vector == 0 ? 0 : read<uint32_t>(vector) * element_size;
    return vector != 0 && holds(vector + 4, size) ? bytes_.substr(vector + 4, size) : "";
  }

  template <class T>
  std::vector<T> numbers(Table table, int field) {
    const std::string_view packed = bytes(table, field, sizeof(T));
    // Tables may share a vector, so a small file could otherwise ask for endless work.
    damaged_ |= (numbers_read_ += packed.size() / sizeof(T)) > bytes_.size();
    if (damaged_ || packed.empty()) return {};
    std::vector<T> items(packed.size() / sizeof(T));
    std::memcpy(items.data(), packed.data(), packed.size());
    return items;
  }

  std::vector<Table> tables(Table table, int field) {
    uint64_t at = child(table, field);
    std::vector<Table> items;
    for (const uint32_t offset : numbers<uint32_t>(table, field)) {
      items.push_back((at += 4) + offset);
    }
    return items;
  }

  // The text will be printed, so it keeps only what a name can hold.
  std::string name(Table table, int field) {
    const std::string_view text = bytes(table, field);
    damaged_ |= text.size() > kMaxNameLength;
    std::string result(text.substr(0, kMaxNameLength));
    for (char& c : result) c = c > ' ' && c <= '~' ? c : '?';
    return result;
  }

 private:
  static constexpr size_t kMaxNameLength = 256;

  bool holds(uint64_t at, uint64_t size) {
    damaged_ |= at > bytes_.size() || bytes_.size() - at < size;
    return !damaged_;
  }

  uint64_t follow(uint64_t at) { return at + read<uint32_t>(at); }

  // Zero if the field is absent.
  uint64_t locate(Table table, int field) {
    if (table == 0) return 0;
    const uint64_t offsets = table - static_cast<uint64_t>(int64_t{read<int32_t>(table)});
    const int entry = 4 + 2 * field;
    const uint16_t offset = entry < read<uint16_t>(offsets) ? read<uint16_t>(offsets + entry) : 0;
    return offset == 0 ? 0 : table + offset;
  }

  std::string_view bytes_;
  uint64_t numbers_read_ = 0;
  bool damaged_ = false;
};

}  // namespace opkiln::executorch_runtime
