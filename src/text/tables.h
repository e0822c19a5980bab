// Reads what python/opkiln/_text/compile/tables.py packs, in place.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace opkiln::text {

struct DamagedTables : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A view of numbers. Reading past its end throws DamagedTables.
class Numbers {
 public:
  Numbers() = default;
  Numbers(const int32_t* data, size_t size) : data_(data), size_(size) {}

  const int32_t* begin() const { return data_; }
  const int32_t* end() const { return data_ + size_; }
  size_t size() const { return size_; }

  int32_t operator[](size_t index) const { return *slice(index, 1).data_; }
  Numbers from(size_t first) const { return slice(first, size_ - first); }
  Numbers slice(size_t first, size_t count) const {
    if (first > size_ || count > size_ - first) throw DamagedTables("a table is too short");
    return {data_ + first, count};
  }

  std::u32string characters() const { return {begin(), end()}; }

  // In sorted rows of `width` numbers, the one that starts with `key`; empty if there is none.
  Numbers find_row(size_t width, std::initializer_list<int32_t> key) const;

 private:
  const int32_t* data_ = nullptr;
  size_t size_ = 0;
};

// Gives out the tables in the order in which they were packed.
class Tables {
 public:
  explicit Tables(Numbers packed);

  std::string_view next_bytes();
  Numbers next_numbers();
  std::vector<Numbers> next_rows();

 private:
  Numbers rest_;
};

}  // namespace opkiln::text
