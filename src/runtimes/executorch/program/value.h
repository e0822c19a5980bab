// What a method takes and returns.
#pragma once

#include <executorch/runtime/core/exec_aten/exec_aten.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "opkiln/macros.h"

namespace opkiln::executorch_runtime {

using Shape = std::vector<int64_t>;

// A view of contiguous elements.
struct Tensor {
  ::executorch::aten::ScalarType type;
  Shape shape;
  const void* data;

  int64_t numel() const {
    int64_t count = 1;
    for (const int64_t size : shape) count *= size;
    return count;
  }
};

using Value = std::variant<std::monostate, Tensor, int64_t, double, bool, std::string_view>;

// An input that the method was not exported for. The text follows the input's name.
struct OPKILN_EXPORT InputError : std::invalid_argument {
  InputError(size_t input, const std::string& fault, bool of_type = false)
      : std::invalid_argument(fault), index(input), is_of_type(of_type) {}

  size_t index;
  bool is_of_type;
};

inline std::string describe_shape(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

}  // namespace opkiln::executorch_runtime
