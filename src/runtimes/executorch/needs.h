// What a .pte needs from the runtime, and how to supply what is missing.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "opkiln/status.h"

namespace opkiln::executorch_runtime {

struct Need {
  std::string name;  // An operator, as in "opkiln::linear.out", or a delegate.
  bool is_delegate = false;
  bool is_registered = false;
  std::string remedy;         // What to import or link.
  bool is_delegated = false;  // Only the graphs of opkiln's delegate call it.
};

// Over all of the program's methods. It is safe on a damaged file.
Status find_needs(const void* program, size_t size, std::vector<Need>& needs);

// ExecuTorch's own lookup logs each miss as an error.
bool has_kernel(const std::string& name);

}  // namespace opkiln::executorch_runtime
