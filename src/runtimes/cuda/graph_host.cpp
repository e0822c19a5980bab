#include "runtimes/cuda/graph_host.h"

#include <algorithm>
#include <cinttypes>
#include <cstring>
#include <utility>

namespace opkiln::cuda {
namespace {

using graph::Binding;

constexpr int64_t kStateAlignment = 64;  // As in python/opkiln/_executorch/graph_writer.py.
constexpr size_t kMostRecordings = 8;
// The driver pipelines a larger copy through pinned memory of its own.
constexpr int64_t kMostLandingBytes = int64_t{4} << 20;

bool has_kernel(const core::Operator& op) {
  return core::select_kernel(op, Device::kCuda, Isa::kReference) != nullptr;
}

std::vector<bool> find_values_read_on_gpu(const graph::Executor& executor) {
  std::vector<bool> is_read(executor.graph().most_bytes.size());
  for (size_t index = 0; index < executor.ops().size(); ++index) {
    if (!has_kernel(*executor.ops()[index])) continue;
    executor.graph().calls[index].for_each_value(
        [&](graph::Value value) { is_read[value.number] = true; });
  }
  return is_read;
}

}  // namespace

GraphHost::~GraphHost() {
  if (stream_ != nullptr) static_cast<void>(wait());
}

Status GraphHost::load(graph::Executor& executor, bool has_gpu, const FetchWeight& fetch_weight) {
  executor_ = &executor;
  const auto& ops = executor.ops();
  const auto on_gpu =
      std::count_if(ops.begin(), ops.end(), [](auto* op) { return has_kernel(*op); });
  std::vector<bool> is_read_on_gpu(executor.graph().bound_count);
  if (has_gpu && on_gpu > 0) {
    device_ = Device::kCuda;
    can_record_ = static_cast<size_t>(on_gpu) == ops.size();
    is_read_on_gpu = find_values_read_on_gpu(executor);
    const CurrentGpu gpu;
    OPKILN_TRY(gpu.status());
    void* stream = nullptr;
    OPKILN_TRY(check(driver().cuStreamCreate(&stream, kNonBlockingStream), "make a stream"));
    stream_.reset(stream);
  }
  OPKILN_TRY(allocate(device_, executor.plan().bytes, "activations", results_));
  return bind_values(is_read_on_gpu, fetch_weight);
}

Status GraphHost::bind_values(const std::vector<bool>& is_read_on_gpu,
                              const FetchWeight& fetch_weight) {
  const std::vector<Binding>& bindings = executor_->graph().bindings;
  int64_t state_bytes = 0;
  for (const Binding& binding : bindings) {
    if (binding.role == Binding::kState) state_bytes += round_up(binding.bytes, kStateAlignment);
  }
  OPKILN_TRY(allocate(device_, state_bytes, "state", state_));
  if (device_ == Device::kCuda) OPKILN_TRY(clear_on_gpu(state_));

  char* next_state = state_.data;
  for (size_t value = 0; value < bindings.size(); ++value) {
    const Binding& binding = bindings[value];
    const Device device = is_read_on_gpu[value] ? Device::kCuda : Device::kCpu;
    if (binding.role == Binding::kState) {
      OPKILN_TRY(executor_->bind({value}, placed(binding.largest, device_, next_state)));
      next_state += round_up(binding.bytes, kStateAlignment);
    } else if (binding.role == Binding::kConstant) {
      OPKILN_TRY(fetch_weight(binding, device, weights_.emplace_back()));
      OPKILN_TRY(executor_->bind({value}, placed(binding.largest, device, weights_.back().data)));
    } else {
      Input& input = inputs_.emplace_back(Input{value, {}});
      if (device == Device::kCpu) continue;
      OPKILN_TRY(allocate(device, binding.bytes, "input", input.on_gpu));
    }
  }
  return Status::success();
}

Status GraphHost::run(const std::vector<TensorView>& inputs, Isa isa,
                      const PlaceOutput& place_output) {
  bool is_replay = false;
  const auto steps = [&] {
    Shapes shapes;
    OPKILN_TRY(bind_inputs(inputs, shapes));
    is_replay = find_recording(shapes, isa);
    OPKILN_TRY(is_replay ? replay() : run_calls(isa));
    if (!is_replay) last_shapes_ = std::move(shapes);
    return shortcuts_.holds_results ? Status::success() : deliver(place_output);
  };
  cpu_scratch_.trim();
  if (device_ == Device::kCpu) return steps();
  const CurrentGpu gpu;
  OPKILN_TRY(gpu.status());
  const Status status = steps();
  if (shortcuts_.holds_results && is_replay && status.ok()) return status;
  const Status finished = wait();
  if (gpu_scratch_.trim()) recordings_.clear();
  return status.ok() ? finished : status;
}

Status GraphHost::bind_inputs(const std::vector<TensorView>& inputs, Shapes& shapes) {
  for (size_t index = 0; index < inputs_.size(); ++index) {
    const auto& [value, on_gpu] = inputs_[index];
    const Binding& binding = executor_->graph().bindings[value];
    const TensorView& given = inputs[index];
    OPKILN_REQUIRE(given.dtype == binding.largest.dtype && bytes_of(given) <= binding.bytes,
                   "input %zu is not of the dtype or size that the graph was recorded for", index);
    shapes.push_back(given.rank);
    shapes.insert(shapes.end(), given.sizes, given.sizes + given.rank);
    const bool crosses = on_gpu.data != nullptr;
    OPKILN_TRY(executor_->bind({value}, crosses ? placed(given, device_, on_gpu.data) : given));
    const TensorView* other = index == 0 ? shortcuts_.first_input : nullptr;
    OPKILN_REQUIRE(other == nullptr || (crosses && other->dtype == given.dtype &&
                                        other->data != nullptr && other->numel() >= given.numel()),
                   "the GPU holds nothing that can be its first input");
    const void* source = other != nullptr ? other->data : given.data;
    if (crosses) OPKILN_TRY(transfer(on_gpu.data, source, bytes_of(given)));
  }
  return Status::success();
}

// Shapes that come twice in a row, as a decode step's do, are recorded. By then their kernels have
// been loaded and their scratch allocated, both of which a capture forbids.
bool GraphHost::find_recording(const Shapes& shapes, Isa isa) {
  const bool is_repeat = std::exchange(last_shapes_, {}) == shapes && !shapes.empty();
  const auto found = std::find_if(recordings_.begin(), recordings_.end(),
                                  [&](const Recording& it) { return it.shapes == shapes; });
  if (found == recordings_.end()) return can_record_ && is_repeat && record(shapes, isa);
  std::rotate(recordings_.begin(), found, found + 1);
  return true;
}

Status GraphHost::replay() {
  outputs_ = recordings_.front().outputs;
  return check(driver().cuGraphLaunch(recordings_.front().launches.get(), stream()),
               "launch a CUDA graph");
}

// A user's kernel may wait for the GPU, which no CUDA graph can hold. Nothing has run by then.
bool GraphHost::record(const Shapes& shapes, Isa isa) {
  can_record_ = false;
  if (driver().cuStreamBeginCapture_v2(stream(), kThreadLocalCapture) != 0) return false;
  const Status status = run_calls(isa);
  void* graph = nullptr;
  void* launches = nullptr;
  const int ended = driver().cuStreamEndCapture(stream(), &graph);
  const std::unique_ptr<void, Release<&Driver::cuGraphDestroy>> captured(graph);
  if (!status.ok() || ended != 0) return false;
  if (driver().cuGraphInstantiateWithFlags(&launches, graph, 0) != 0) return false;
  if (recordings_.size() == kMostRecordings) recordings_.pop_back();
  recordings_.insert(recordings_.begin(), Recording{shapes, {launches, {}}, outputs_});
  can_record_ = true;
  return true;
}

Status GraphHost::run_calls(Isa isa) {
  OPKILN_TRY(executor_->run(*this, results_.data, isa));
  outputs_.clear();
  for (size_t index = 0; index < executor_->graph().outputs.size(); ++index) {
    outputs_.push_back(executor_->output(index));
  }
  return Status::success();
}

Status GraphHost::deliver(const PlaceOutput& place_output) {
  for (size_t index = 0; index < outputs_.size(); ++index) {
    const TensorView& result = outputs_[index];
    const int64_t bytes = bytes_of(result);
    TensorView target = result;
    OPKILN_TRY(place_output(index, target));
    if (result.device == Device::kCpu || bytes == 0) {
      OPKILN_TRY(copy(Device::kCpu, target.data, result.data, bytes));
    } else if (bytes > kMostLandingBytes) {
      OPKILN_TRY(transfer(target.data, result.data, bytes));
    } else {
      if (landing_.bytes < bytes) OPKILN_TRY(allocate_pinned(2 * bytes, "results", landing_));
      OPKILN_TRY(transfer(landing_.data, result.data, bytes));
      OPKILN_TRY(wait());
      std::memcpy(target.data, landing_.data, bytes);
    }
  }
  return Status::success();
}

Status GraphHost::call(const core::Operator& op, core::Frame& frame, Isa isa) {
  is_call_on_cpu_ = device_ == Device::kCpu || !has_kernel(op);
  if (is_call_on_cpu_ && device_ == Device::kCuda) {
    for (const core::Argument& arg : op.args) {
      for (TensorView& view : arg.is_output() ? core::Views{} : frame.tensors(arg)) {
        if (view.device == Device::kCpu) continue;
        OPKILN_TRY(stage(view, arg.role == core::Role::kMutated));
        OPKILN_TRY(transfer(view.data, staged_.back().home, bytes_of(view)));
      }
    }
    OPKILN_TRY(wait());
  }
  return core::call(op, frame, *this, isa);
}

Status GraphHost::run_kernel(const core::Operator& op, core::Frame& frame,
                             const detail::KernelSpec& kernel) {
  if (!is_call_on_cpu_ || device_ == Device::kCpu) return kernel.run(frame.args(), *this);
  for (size_t index = op.input_count; index < op.args.size(); ++index) {
    OPKILN_TRY(stage(*frame.find<TensorView>(op.args[index]), /*is_written=*/true));
  }
  OPKILN_TRY(kernel.run(frame.args(), *this));
  for (const auto& [view, home, is_written] : staged_) {
    if (is_written) OPKILN_TRY(transfer(home, view->data, bytes_of(*view)));
    *view = placed(*view, Device::kCuda, home);
  }
  return wait();
}

Status GraphHost::stage(TensorView& view, bool is_written) {
  staged_.push_back({&view, view.data, is_written});
  view = placed(view, Device::kCpu, cpu_scratch_.take(bytes_of(view)));
  OPKILN_REQUIRE(view.data != nullptr, "out of memory for a copy of %" PRId64 " bytes on the CPU",
                 bytes_of(view));
  return Status::success();
}

void* GraphHost::borrow(int64_t bytes) {
  return (is_call_on_cpu_ ? cpu_scratch_ : gpu_scratch_).take(bytes);
}

// The GPU runs launches in their order, so the next op's may have this one's scratch.
void GraphHost::release_scratch() {
  cpu_scratch_.rewind();
  gpu_scratch_.rewind();
  staged_.clear();
}

Status GraphHost::transfer(void* target, const void* source, int64_t bytes) {
  if (bytes == 0) return Status::success();
  return check(driver().cuMemcpyAsync(target, source, bytes, stream()), "copy to or from the GPU");
}

Status GraphHost::wait() {
  const CurrentGpu gpu;
  return check(driver().cuStreamSynchronize(stream()), "finish the GPU's work");
}

}  // namespace opkiln::cuda
