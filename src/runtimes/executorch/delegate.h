// opkiln's delegates, which run a stored graph of src/graph on a GPU, or else on the CPU.
//
// For Metal, a call passes the graph's bound values, then its outputs. So weights and state are the
// program's own tensors, which the GPU uses in place. For CUDA, the graph describes them and the
// delegate owns them, so a call passes only inputs and outputs.
#pragma once

#include <string_view>

#include "opkiln/status.h"

namespace opkiln::cuda {
class GraphHost;
}

namespace opkiln::executorch_runtime {

inline constexpr char kMetalDelegate[] = "OpkilnMetal";
inline constexpr char kCudaDelegate[] = "OpkilnCuda";

inline bool is_own_delegate(std::string_view name) {
  return name == kMetalDelegate || name == kCudaDelegate;
}

// Doing it again does nothing.
Status register_delegates();

// The last graph for CUDA that this thread has loaded since it last asked, or null. It lasts as
// long as its method, from which ExecuTorch itself offers no way to a delegate.
cuda::GraphHost* take_loaded_graph();

}  // namespace opkiln::executorch_runtime
