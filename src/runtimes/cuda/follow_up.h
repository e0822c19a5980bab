#pragma once

#include <memory>
#include <vector>

#include "core/call.h"
#include "runtimes/cuda/graph_host.h"

namespace opkiln::cuda {

// Calls one more op behind a graph, so that a large result need not leave the GPU.
class FollowUp final : private core::Host {
 public:
  explicit FollowUp(GraphHost& graph) : graph_(graph) {}
  ~FollowUp();

  // The op's leading inputs are the graph's first result as a batch of one, then `others`, which
  // are on the CPU. It doesn't wait.
  Status launch(const core::Operator& op, const std::vector<TensorView>& others);

  // The op's one output, on the GPU. It has no data before a launch, and lasts until the next.
  const TensorView& result() const { return result_; }

  // The same on the CPU. It waits for that, and for nothing that was launched later.
  Status collect(TensorView& output);

 private:
  Status call(const core::Operator& op, const std::vector<TensorView>& others, TensorView& output);
  Status place(TensorView& view);

  Status allocate_output(int /*index*/, TensorView& view) override { return place(view); }
  Status shrink_output(int /*index*/, const TensorView& /*view*/) override {
    return Status::success();
  }
  void* stream() const override { return graph_.stream(); }
  void* borrow(int64_t bytes) override { return scratch_.take(bytes); }
  int threads() const override { return 1; }
  void run_workers(int /*workers*/, void* data, Work work) override { work(data, 0); }

  GraphHost& graph_;
  Scratch scratch_{Device::kCuda};
  TensorView result_ = {};
  Memory landing_;
  std::unique_ptr<void, Release<&Driver::cuEventDestroy_v2>> landed_;
};

}  // namespace opkiln::cuda
