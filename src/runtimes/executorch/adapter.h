// What the kernels' adapter shares with the delegate.
#pragma once

#include <string>

#include "core/registry.h"

namespace opkiln::executorch_runtime {

core::Registry& registry();

// Logs it, and keeps it for take_executorch_error.
void report_error(std::string text);

}  // namespace opkiln::executorch_runtime
