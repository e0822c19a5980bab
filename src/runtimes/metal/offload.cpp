#include "runtimes/metal/offload.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <utility>

#include "runtimes/metal/pipeline_cache.h"

namespace opkiln::metal {
namespace {

constexpr const char* kThresholdVariable = "OPKILN_METAL_MIN_WORK";

// An estimate, not a measurement: a CPU that multiplies 2e11 times a second gets this far in the
// half millisecond that mapping the pages, submitting and waiting are assumed to take.
constexpr double kDefaultThreshold = 1e8;

// Negative if the variable is malformed.
double threshold() {
  static const double operations = [] {
    const char* text = std::getenv(kThresholdVariable);
    if (text == nullptr || *text == '\0') return kDefaultThreshold;
    char* end = nullptr;
    const double value = std::strtod(text, &end);
    return *end == '\0' && value >= 0 ? value : -1;
  }();
  return operations;
}

bool has_float64(const core::Operator& op, core::Frame& frame) {
  return std::any_of(op.args.begin(), op.args.end(), [&](const core::Argument& arg) {
    const TensorView* view = frame.tensors(arg).first;
    return view != nullptr && view->dtype == DType::kFloat64;
  });
}

// Metal wraps only whole pages. Those around a tensor are mapped, since part of each is in use.
gpu::Pages pages_around(const TensorView& view) {
  static const auto page = static_cast<int64_t>(sysconf(_SC_PAGESIZE));
  const auto before = static_cast<int64_t>(reinterpret_cast<uintptr_t>(view.data) % page);
  const int64_t bytes = (view.offset_of(view.numel() - 1) + 1) * size_of(view.dtype);
  return {view.as<char>() - before, static_cast<size_t>(round_up(before + bytes, page))};
}

// Joins ranges that share a page, as neighbours in ExecuTorch's arena do, so that no byte belongs
// to two buffers. Returns, for each range, the index of the joined one that holds it.
std::vector<int> join_overlapping(const std::vector<gpu::Pages>& ranges,
                                  std::vector<gpu::Pages>& joined) {
  std::vector<int> order(ranges.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](int a, int b) { return std::less<>()(ranges[a].first, ranges[b].first); });
  std::vector<int> holders(ranges.size());
  for (const int index : order) {
    const gpu::Pages& range = ranges[index];
    if (joined.empty() || range.first >= joined.back().first + joined.back().bytes) {
      joined.push_back(range);
    }
    gpu::Pages& last = joined.back();
    last.bytes = std::max(last.bytes, static_cast<size_t>(range.first - last.first) + range.bytes);
    holders[index] = static_cast<int>(joined.size()) - 1;
  }
  return holders;
}

}  // namespace

Status Offload::run(const core::Operator& op, core::Frame& frame,
                    const opkiln::detail::KernelSpec& on_cpu) {
  const auto* on_gpu = core::select_kernel(op, Device::kMetal, Isa::kReference);
  if (on_gpu != nullptr && gpu::is_available() && !has_float64(op, frame)) {
    const Status status = on_gpu->run(frame.args(), context_);
    if (!declined_) return status.ok() ? submit() : status;
  }
  return on_cpu.run(frame.args(), context_);
}

Status Offload::expect_work(double operations) {
  OPKILN_REQUIRE(threshold() >= 0, "%s must be a number of at least 0, got \"%s\"",
                 kThresholdVariable, std::getenv(kThresholdVariable));
  // Once a shader is launched, a mutated argument may have changed.
  declined_ = !started_ && operations < threshold();
  OPKILN_REQUIRE(!declined_, "too small for the GPU");
  return Status::success();
}

Status Offload::allocate(TensorView& view) {
  char* bytes = nullptr;
  OPKILN_TRY(context_.scratch(bytes, view.numel() * size_of(view.dtype)));
  view.data = bytes;
  return Status::success();
}

Status Offload::dispatch(const detail::Dispatch& dispatch) {
  static auto* pipelines = new PipelineCache<void*, void*>(gpu::compile, gpu::link);
  gpu::Command command{nullptr, dispatch.grid, {}};
  OPKILN_TRY(pipelines->find(dispatch, command.pipeline));
  for (const Argument& argument : dispatch.arguments) {
    if (argument.tensor == nullptr) {
      command.bindings.push_back({gpu::Binding::kValue, argument.bits});
      continue;
    }
    const gpu::Pages pages = pages_around(*argument.tensor);
    command.bindings.push_back(
        {static_cast<int>(tensor_pages_.size()), argument.tensor->as<char>() - pages.first});
    tensor_pages_.push_back(pages);
  }
  commands_.push_back(std::move(command));
  started_ = true;
  return Status::success();
}

Status Offload::read(const TensorView& view, void* values) {
  OPKILN_TRY(submit());
  std::memcpy(values, view.data, size_of(view.dtype));
  return Status::success();
}

Status Offload::submit() {
  if (commands_.empty()) return Status::success();
  const std::vector<gpu::Pages> ranges = std::exchange(tensor_pages_, {});
  std::vector<gpu::Command> commands = std::exchange(commands_, {});
  std::vector<gpu::Pages> memory;
  const std::vector<int> holders = join_overlapping(ranges, memory);
  for (gpu::Command& command : commands) {
    for (gpu::Binding& binding : command.bindings) {
      if (binding.pages == gpu::Binding::kValue) continue;
      const int holder = holders[binding.pages];
      binding = {holder, binding.offset + (ranges[binding.pages].first - memory[holder].first)};
    }
  }
  return gpu::submit(memory, commands);
}

}  // namespace opkiln::metal
