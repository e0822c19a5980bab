#pragma once

#include "core/registry.h"

namespace opkiln::torch_runtime {

// The ops that PyTorch knows.
core::Registry& registry();

// The highest level that this thread's calls may use.
Isa current_isa();

}  // namespace opkiln::torch_runtime
