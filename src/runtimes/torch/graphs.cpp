// Runs a whole graph on PyTorch's threads or stream. python/opkiln/_graph/executor.py reaches these
// functions through ctypes, and keeps alive the tensors whose addresses it passes.
#include <algorithm>
#include <memory>
#include <new>
#include <string>

#include "core/checks.h"
#include "graph/executor.h"
#include "runtimes/torch/registry.h"
#include "runtimes/torch/resources.h"

namespace opkiln::torch_runtime {

// A contiguous tensor, as a row of int64.
struct TensorRow {
  int64_t address;
  int64_t dtype;
  int64_t device;
  int64_t device_index;
  int64_t rank;
  int64_t sizes[kMaxRank];
};

namespace {

class GraphHost final : public Lending<graph::Host> {
  void release_scratch() override { resources().release_scratch(); }
};

// Returns null, or why it failed. The text lasts until the thread's next call.
template <class Body>
const char* reporting(const Body& body) {
  thread_local std::string error;
  try {
    const Status status = body();
    if (status.ok()) return nullptr;
    error = status.message();
    return error.c_str();
  } catch (const std::bad_alloc&) {
    return "out of memory for the graph";
  }
}

Status bind_rows(graph::Executor& executor, size_t first, const TensorRow* rows, size_t count) {
  for (size_t index = 0; index < count; ++index) {
    const TensorRow& row = rows[index];
    TensorView view;
    view.data = reinterpret_cast<void*>(row.address);  // NOLINT(performance-no-int-to-ptr)
    view.dtype = static_cast<DType>(row.dtype);
    view.device = static_cast<Device>(row.device);
    view.device_index = static_cast<int32_t>(row.device_index);
    view.rank = static_cast<int32_t>(row.rank);
    std::copy_n(row.sizes, row.rank, view.sizes);
    core::set_contiguous_strides(view);
    OPKILN_TRY(executor.bind({first + index}, view));
  }
  return Status::success();
}

}  // namespace

extern "C" {

// Sets `offsets`, which has room for each value's and then for the arena's size.
OPKILN_EXPORT const char* opkiln_graph_plan(const void* stored, size_t size, int64_t* offsets) {
  return reporting([&] {
    graph::Graph graph;
    OPKILN_TRY(graph::read_graph(stored, size, graph));
    const graph::MemoryPlan plan = graph::plan_memory(graph);
    *std::copy(plan.offsets.begin(), plan.offsets.end(), offsets) = plan.bytes;
    return Status::success();
  });
}

// `constants` are the last of the bound values.
OPKILN_EXPORT const char* opkiln_graph_load(const void* stored, size_t size,
                                            const TensorRow* constants, size_t count,
                                            graph::Executor** loaded) {
  return reporting([&] {
    graph::Graph graph;
    OPKILN_TRY(graph::read_graph(stored, size, graph));
    const size_t first = graph.bound_count - count;
    auto executor = std::make_unique<graph::Executor>();
    OPKILN_TRY(executor->load(std::move(graph),
                              [](const std::string& name) { return registry().find(name); }));
    OPKILN_TRY(bind_rows(*executor, first, constants, count));
    *loaded = executor.release();
    return Status::success();
  });
}

// `arguments` are the first of the bound values. Sets the sizes in each of `outputs`.
OPKILN_EXPORT const char* opkiln_graph_run(graph::Executor* executor, const TensorRow* arguments,
                                           size_t count, void* arena, TensorRow* outputs) {
  return reporting([&] {
    OPKILN_TRY(bind_rows(*executor, 0, arguments, count));
    GraphHost host;
    OPKILN_TRY(executor->run(host, arena, current_isa()));
    for (size_t index = 0; index < executor->graph().outputs.size(); ++index) {
      const TensorView& view = executor->output(index);
      outputs[index].rank = view.rank;
      std::copy_n(view.sizes, view.rank, outputs[index].sizes);
    }
    return Status::success();
  });
}

OPKILN_EXPORT const char* opkiln_graph_free(graph::Executor* executor) {
  delete executor;
  return nullptr;
}
}

}  // namespace opkiln::torch_runtime
