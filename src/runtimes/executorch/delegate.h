// opkiln's delegate, which runs a stored graph on an Apple GPU, or else on the CPU.
//
// Its blob is the graph of src/graph. A call passes the graph's bound values, then its outputs. So
// weights and state are the program's own tensors, which the GPU uses in place.
#pragma once

#include "opkiln/status.h"

namespace opkiln::executorch_runtime {

inline constexpr char kMetalDelegate[] = "OpkilnMetal";

// Doing it again does nothing.
Status register_delegate();

}  // namespace opkiln::executorch_runtime
