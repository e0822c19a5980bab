#pragma once

#include <cstdint>
#include <vector>

#include "graph/graph.h"

namespace opkiln::graph {

// Where each result lies in one block of memory, the arena.
struct MemoryPlan {
  static constexpr int64_t kAlignment = 256;  // As a GPU's own allocations have.

  std::vector<int64_t> offsets;  // For each value; a bound one has none.
  int64_t bytes = 0;
};

// Results share memory once their last reader has run. A call's results never overlap its operands,
// and the graph's outputs last to the end.
MemoryPlan plan_memory(const Graph& graph);

}  // namespace opkiln::graph
