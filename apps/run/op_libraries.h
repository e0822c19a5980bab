#pragma once

#include <string>
#include <vector>

namespace opkiln::run {

// The file that --ops names.
std::string find_op_library(const std::string& name);

// Registers opkiln's ops, then those of each library: a path, or the name of a Python package
// that is installed beside opkiln. A failure is a std::runtime_error.
void register_op_libraries(const std::vector<std::string>& libraries);

}  // namespace opkiln::run
