// The weights of the CUDA delegate, which are a program's named data.
#pragma once

#include <executorch/runtime/core/named_data_map.h>

#include "graph/graph.h"
#include "runtimes/cuda/memory.h"

namespace opkiln::executorch_runtime {

// One that goes to the GPU keeps no memory on the CPU. A program's graphs share each weight.
Status fetch_weight(const ::executorch::runtime::NamedDataMap* data, const graph::Binding& binding,
                    Device device, cuda::Memory& weight);

}  // namespace opkiln::executorch_runtime
