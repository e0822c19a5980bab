#pragma once

#include <memory>
#include <vector>

#include "graph/executor.h"
#include "runtimes/metal/command_list.h"

namespace opkiln::metal {

// Memory that the GPU can wrap. A block stays where it is, since pending launches may use it.
class Blocks {
 public:
  // Null when memory is short.
  char* take(int64_t bytes);
  void rewind() { used_ = 0; }
  void join_in(CommandList& commands) const;

 private:
  struct Unmap {
    size_t bytes;
    void operator()(char* start) const;
  };

  std::vector<std::unique_ptr<char, Unmap>> blocks_;  // The last is in use, and the largest.
  size_t used_ = 0;
};

// Runs a graph on tensors in the CPU's memory, with one wait for the GPU at its end. An op that the
// GPU can't run runs on the CPU, and waits only if it shares a tensor with a pending launch.
// A runtime adds its threads.
class GraphHost : public graph::Host, private Encoder {
 public:
  // `bound` are the graph's bound values, whose memory must outlast this host.
  Status run(graph::Executor& executor, const std::vector<TensorView>& bound, Isa isa);

 protected:
  ~GraphHost() = default;

 private:
  Status enter_call(const core::Operator& op, core::Frame& frame) final;
  Status run_kernel(const core::Operator& op, core::Frame& frame,
                    const opkiln::detail::KernelSpec& on_cpu) final;
  void* borrow(int64_t bytes) final { return cpu_scratch_.take(bytes); }
  void release_scratch() final;
  Encoder* metal_encoder() final { return this; }

  Status allocate(TensorView& view) final;
  Status dispatch(const detail::Dispatch& dispatch) final { return commands_.add(dispatch); }
  Status read(const TensorView& view, void* values) final;

  bool is_pending(const TensorView& view, bool writes) const;
  Status wait_for_tensors(const core::Operator& op, core::Frame& frame);
  Status wait();

  Blocks arena_blocks_;
  Blocks cpu_scratch_;
  Blocks gpu_scratch_;
  CommandList commands_;  // After the memory that it has wrapped, so that it ends first.
  char* results_ = nullptr;
  const std::vector<TensorView>* bound_ = nullptr;
  // Of the launches that have not been waited for.
  std::vector<Bytes> reads_;
  std::vector<Bytes> writes_;
};

}  // namespace opkiln::metal
