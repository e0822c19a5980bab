// Checks a .pte before ExecuTorch trusts it. ExecuTorch's own verification sees only that each
// FlatBuffer offset is inside the file; it follows many of the numbers in the tables unchecked.
#pragma once

#include <map>
#include <stdexcept>
#include <string>
#include <string_view>

#include "runtimes/executorch/program/file.h"

namespace opkiln::executorch_runtime {

struct Damaged : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void expect(bool holds, const char* fault) {
  if (!holds) throw Damaged(fault);
}

// The program's FlatBuffer, which is all of it but the segments of data.
Pages read_structure(const ProgramFile& file);

// Throws Damaged, which says what is wrong. The values of weights are not checked.
void verify_program(const ProgramFile& file, std::string_view structure);

// The size of each piece of named data, which is where XNNPACK's weights are.
using NamedSizes = std::map<std::string_view, uint64_t>;

// Throws Damaged. Returns how many tensors a call must pass.
size_t verify_xnnpack(std::string_view blob, const NamedSizes& named);

}  // namespace opkiln::executorch_runtime
