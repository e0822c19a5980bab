#pragma once

#include <string>

namespace opkiln::run {

// A mapped file that is cut short, or whose indices are overwritten under a kernel, crashes the
// process. From now on, a crash after this file has changed is an error message and status 1.
void explain_crashes_if_changed(const std::string& path);

}  // namespace opkiln::run
