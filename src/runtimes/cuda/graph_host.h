#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "graph/executor.h"
#include "runtimes/cuda/driver.h"
#include "runtimes/cuda/memory.h"

namespace opkiln::cuda {

// Runs a graph that describes its bound values. It owns a stream, the weights and the state, so
// only inputs and results cross. An op with no CUDA kernel runs on the CPU, on copies of its
// tensors. With no GPU, all of them run there. A runtime adds its threads.
class GraphHost : public graph::Host {
 public:
  using FetchWeight = std::function<Status(const graph::Binding&, Device, Memory&)>;
  // Gives a result its place on the CPU, by setting `view.data`.
  using PlaceOutput = std::function<Status(size_t index, TensorView& view)>;

  // `executor` must outlast this host.
  Status load(graph::Executor& executor, bool has_gpu, const FetchWeight& fetch_weight);

  Device device() const { return device_; }
  size_t input_count() const { return inputs_.size(); }
  // Its pieces follow each other as they would in a program's own memory.
  const Memory& state() const { return state_; }

  // `inputs` are on the CPU. Once it returns, the GPU has finished.
  Status run(const std::vector<TensorView>& inputs, Isa isa, const PlaceOutput& place_output);

  // How a run keeps its tensors on the GPU.
  struct Shortcuts {
    // It places no outputs, and may return before the GPU has finished.
    bool holds_results = false;
    // Its first input takes its values from the start of this.
    const TensorView* first_input = nullptr;
  };
  void set_shortcuts(const Shortcuts& shortcuts) { shortcuts_ = shortcuts; }
  const std::vector<TensorView>& outputs() const { return outputs_; }

  // These three are for a graph on the GPU.
  void* stream() const final { return stream_.get(); }
  Status transfer(void* target, const void* source, int64_t bytes);
  Status wait();

 protected:
  ~GraphHost();

 private:
  using Shapes = std::vector<int64_t>;

  struct Input {
    size_t value;
    Memory on_gpu;  // Empty if only the CPU reads it.
  };

  // A run's launches as a CUDA graph, for any inputs of the same shapes.
  struct Recording {
    Shapes shapes;
    std::unique_ptr<void, Release<&Driver::cuGraphExecDestroy>> launches;
    std::vector<TensorView> outputs;
  };

  // A tensor of a call on the CPU, and where it lies on the GPU.
  struct Staged {
    TensorView* view;
    void* home;
    bool is_written;
  };

  Status call(const core::Operator& op, core::Frame& frame, Isa isa) final;
  Status run_kernel(const core::Operator& op, core::Frame& frame,
                    const detail::KernelSpec& kernel) final;
  void* borrow(int64_t bytes) final;
  void release_scratch() final;

  Status bind_values(const std::vector<bool>& is_read_on_gpu, const FetchWeight& fetch_weight);
  Status bind_inputs(const std::vector<TensorView>& inputs, Shapes& shapes);
  // If these two succeed, that recording is the first.
  bool find_recording(const Shapes& shapes, Isa isa);
  bool record(const Shapes& shapes, Isa isa);
  Status replay();
  Status run_calls(Isa isa);
  Status deliver(const PlaceOutput& place_output);
  Status stage(TensorView& view, bool is_written);

  graph::Executor* executor_ = nullptr;
  Device device_ = Device::kCpu;
  std::vector<Memory> weights_;
  std::vector<Input> inputs_;
  Memory state_;
  Memory results_;
  Memory landing_;  // Where a result arrives from the GPU.
  Scratch cpu_scratch_{Device::kCpu};
  Scratch gpu_scratch_{Device::kCuda};
  std::unique_ptr<void, Release<&Driver::cuStreamDestroy_v2>> stream_;
  std::vector<TensorView> outputs_;
  Shortcuts shortcuts_;

  bool can_record_ = false;
  Shapes last_shapes_;                 // Of the last run, unless that was a replay.
  std::vector<Recording> recordings_;  // The one used last is first.

  bool is_call_on_cpu_ = true;
  std::vector<Staged> staged_;
};

}  // namespace opkiln::cuda
