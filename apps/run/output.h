// Writes --output's files without harming any other. Every failure is a std::runtime_error.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace opkiln::run {

// Refuses an output that can't be written, or is one of the sources or another output by any name.
void check_outputs(const std::vector<std::string>& outputs,
                   const std::vector<std::string>& sources);

bool is_stdout(const std::string& path);

// A pipe or a device is written through. A file is replaced once the new one is whole, and keeps
// its mode and owner; a link to it stays a link.
void write_output(const std::string& path, std::initializer_list<std::string_view> parts);

}  // namespace opkiln::run
