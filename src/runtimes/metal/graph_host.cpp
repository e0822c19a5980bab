#include "runtimes/metal/graph_host.h"

#include <sys/mman.h>

#include <algorithm>
#include <cinttypes>
#include <cstring>

namespace opkiln::metal {
namespace {

constexpr int64_t kBlockBytes = int64_t{1} << 20;

bool is_written(const core::Argument& arg) {
  return arg.is_output() || arg.role == core::Role::kMutated;
}

}  // namespace

void Blocks::Unmap::operator()(char* start) const { munmap(start, bytes); }

char* Blocks::take(int64_t bytes) {
  const auto size = static_cast<size_t>(round_up(bytes, Context::kScratchAlignment));
  const size_t capacity = blocks_.empty() ? 0 : blocks_.back().get_deleter().bytes;
  if (blocks_.empty() || size > capacity - used_) {
    const auto length =
        static_cast<size_t>(round_up(static_cast<int64_t>(capacity + size + 1), kBlockBytes));
    void* start = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return nullptr;
    blocks_.emplace_back(static_cast<char*>(start), Unmap{length});
    used_ = 0;
  }
  return blocks_.back().get() + std::exchange(used_, used_ + size);
}

void Blocks::join_in(CommandList& commands) const {
  for (const auto& block : blocks_) {
    commands.join({block.get(), block.get() + block.get_deleter().bytes});
  }
}

Status GraphHost::run(graph::Executor& executor, const std::vector<TensorView>& bound, Isa isa) {
  if (results_ == nullptr) results_ = arena_blocks_.take(executor.plan().bytes);
  OPKILN_REQUIRE(results_ != nullptr, "out of memory for %" PRId64 " bytes of activations",
                 executor.plan().bytes);
  bound_ = &bound;
  for (size_t index = 0; index < bound.size(); ++index) {
    OPKILN_TRY(executor.bind({index}, bound[index]));
  }
  // What an earlier run left, if it failed.
  commands_.clear();
  reads_.clear();
  writes_.clear();
  OPKILN_TRY(executor.run(*this, results_, isa));
  return wait();
}

Status GraphHost::enter_call(const core::Operator& op, core::Frame& frame) {
  if (find_kernel(op, frame) == nullptr) return wait_for_tensors(op, frame);
  // Checks read the values of tensors on the CPU, and these have none yet.
  for (const core::Argument& arg : op.args) {
    for (TensorView& view : frame.tensors(arg)) {
      if (is_pending(view, false)) view.device = Device::kMetal;
    }
  }
  return Status::success();
}

Status GraphHost::run_kernel(const core::Operator& op, core::Frame& frame,
                             const opkiln::detail::KernelSpec& on_cpu) {
  const auto* on_gpu = find_kernel(op, frame);
  if (on_gpu == nullptr) {
    OPKILN_TRY(wait_for_tensors(op, frame));  // Now with its outputs.
    return on_cpu.run(frame.args(), *this);
  }
  OPKILN_TRY(on_gpu->run(frame.args(), *this));
  for (const core::Argument& arg : op.args) {
    for (const TensorView& view : frame.tensors(arg)) {
      // Each layer writes to the same few places, so that list stays short.
      const Bytes own(view);
      const auto is_own = [&](const Bytes& it) {
        return it.begin == own.begin && it.end == own.end;
      };
      if (!is_written(arg)) {
        reads_.push_back(own);
      } else if (std::none_of(writes_.begin(), writes_.end(), is_own)) {
        writes_.push_back(own);
      }
    }
  }
  return Status::success();
}

// The GPU runs launches in their order, so the next op's may have this one's scratch.
void GraphHost::release_scratch() {
  cpu_scratch_.rewind();
  gpu_scratch_.rewind();
}

Status GraphHost::allocate(TensorView& view) {
  view.data = gpu_scratch_.take(view.numel() * size_of(view.dtype));
  OPKILN_REQUIRE(view.data != nullptr, "out of memory for %" PRId64 " elements of scratch",
                 view.numel());
  return Status::success();
}

Status GraphHost::read(const TensorView& view, void* values) {
  OPKILN_TRY(wait());
  std::memcpy(values, view.data, size_of(view.dtype));
  return Status::success();
}

bool GraphHost::is_pending(const TensorView& view, bool writes) const {
  const Bytes own(view);
  const auto meets = [&](const Bytes& it) { return it.begin < own.end && own.begin < it.end; };
  return std::any_of(writes_.begin(), writes_.end(), meets) ||
         (writes && std::any_of(reads_.begin(), reads_.end(), meets));
}

Status GraphHost::wait_for_tensors(const core::Operator& op, core::Frame& frame) {
  for (const core::Argument& arg : op.args) {
    for (const TensorView& view : frame.tensors(arg)) {
      if (is_pending(view, is_written(arg))) return wait();
    }
  }
  return Status::success();
}

Status GraphHost::wait() {
  // Whole, so that each submission has the same buffers.
  arena_blocks_.join_in(commands_);
  gpu_scratch_.join_in(commands_);
  for (const TensorView& view : *bound_) commands_.join(Bytes(view));
  reads_.clear();
  writes_.clear();
  return commands_.submit();
}

}  // namespace opkiln::metal
