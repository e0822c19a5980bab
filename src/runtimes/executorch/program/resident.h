#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtimes/cuda/follow_up.h"
#include "runtimes/executorch/program/value.h"

namespace opkiln::executorch_runtime {

// What stays on a method's device between calls: its state, snapshots of that, and on a GPU perhaps
// its result. Program describes each function.
class Resident {
 public:
  // For a method whose state is in the program's own memory.
  explicit Resident(cuda::Memory state) : state_(std::move(state)) {}
  // For one that is only this graph.
  explicit Resident(cuda::GraphHost& graph);

  int64_t state_bytes() const { return state_.bytes; }
  Status save(int64_t snapshot, int64_t bytes);
  Status restore(int64_t snapshot);

  // While one exists, a result on the GPU stays there.
  class Holding {
   public:
    Holding(const Resident& resident, bool is_fed);
    ~Holding();
    Holding(const Holding&) = delete;
    Holding& operator=(const Holding&) = delete;

   private:
    cuda::GraphHost* graph_;
  };

  bool can_follow(const std::string& op) const;
  Status follow(const std::string& op, const std::vector<Tensor>& others);
  Status collect(Tensor& output);

 private:
  Device device() const { return on_gpu_ != nullptr ? Device::kCuda : Device::kCpu; }
  Status copy(void* target, const void* source, int64_t bytes);

  cuda::Memory state_;
  std::map<int64_t, cuda::Memory> snapshots_;
  cuda::GraphHost* on_gpu_ = nullptr;
  std::optional<cuda::FollowUp> follow_up_;
};

}  // namespace opkiln::executorch_runtime
