// Runs a graph through core::call, on any runtime that lends it a Host.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/call.h"
#include "graph/graph.h"
#include "graph/memory_plan.h"

namespace opkiln::graph {

class Executor;

// A runtime adds its threads, stream and scratch to this. Results go where the plan says.
class Host : public core::Host {
 public:
  Status allocate_output(int index, TensorView& view) final;
  Status shrink_output(int /*index*/, const TensorView& /*view*/) final {
    return Status::success();
  }

 protected:
  ~Host() = default;

  // A host may move the tensors of an op that has no kernel for their device.
  virtual Status call(const core::Operator& op, core::Frame& frame, Isa isa) {
    return core::call(op, frame, *this, isa);
  }

  // A call has returned, so its scratch can serve the next.
  virtual void release_scratch() = 0;

 private:
  friend class Executor;

  const core::Operator* op_ = nullptr;
  char* arena_ = nullptr;
  // Of the running call's results.
  const int64_t* offsets_ = nullptr;
  const int64_t* most_bytes_ = nullptr;
};

// It serves one run at a time.
class Executor {
 public:
  // Gives null for an op that the runtime lacks.
  using FindOp = std::function<const core::Operator*(const std::string& name)>;

  // Finds each call's op, checks that its operands are of the declared kinds, and plans memory.
  Status load(Graph graph, const FindOp& find_op);

  const Graph& graph() const { return graph_; }
  const MemoryPlan& plan() const { return plan_; }
  const std::vector<const core::Operator*>& ops() const { return ops_; }  // For each call.

  // Each bound value needs this before a run, and keeps its tensor from one run to the next.
  Status bind(Value value, const TensorView& tensor);

  // `arena` has plan().bytes on the tensors' device. An error names the op and the argument.
  Status run(Host& host, void* arena, Isa isa);

  // After a run. It lies in the arena.
  const TensorView& output(size_t index) const { return values_[graph_.outputs[index].number]; }

 private:
  Status set_inputs(const Call& call, const core::Operator& op, core::Frame& frame) const;
  Status run_call(const Call& call, const core::Operator& op, Host& host, Isa isa);

  Graph graph_;
  MemoryPlan plan_;
  std::vector<const core::Operator*> ops_;
  std::vector<TensorView> values_;
  std::vector<bool> is_bound_;
};

}  // namespace opkiln::graph
