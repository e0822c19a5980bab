#include "runtimes/metal/command_list.h"

#include <unistd.h>

#include <algorithm>

#include "core/call.h"
#include "runtimes/metal/pipeline_cache.h"

namespace opkiln::metal {
namespace {

// Joins ranges that share a page, as neighbours in ExecuTorch's arena do: Metal orders work by
// buffer, so no byte may belong to two.
std::vector<gpu::Pages> join_overlapping(std::vector<gpu::Pages> ranges) {
  std::sort(ranges.begin(), ranges.end(),
            [](const auto& a, const auto& b) { return std::less<>()(a.first, b.first); });
  std::vector<gpu::Pages> joined;
  for (const gpu::Pages& range : ranges) {
    if (joined.empty() || range.first >= joined.back().first + joined.back().bytes) {
      joined.push_back(range);
    }
    gpu::Pages& last = joined.back();
    last.bytes = std::max(last.bytes, static_cast<size_t>(range.first - last.first) + range.bytes);
  }
  return joined;
}

}  // namespace

Bytes::Bytes(const TensorView& view) : begin(view.as<char>()), end(begin) {
  if (begin != nullptr && view.numel() > 0) {
    end += (view.offset_of(view.numel() - 1) + 1) * size_of(view.dtype);
  }
}

const opkiln::detail::KernelSpec* find_kernel(const core::Operator& op, core::Frame& frame) {
  const bool has_float64 = std::any_of(op.args.begin(), op.args.end(), [&](const auto& arg) {
    const TensorView* view = frame.tensors(arg).first;
    return view != nullptr && view->dtype == DType::kFloat64;
  });
  if (has_float64 || gpu::why_unavailable() != nullptr) return nullptr;
  return core::select_kernel(op, Device::kMetal, Isa::kReference);
}

Status CommandList::add(const detail::Dispatch& dispatch) {
  static auto* pipelines = new PipelineCache<void*, void*>(gpu::compile, gpu::link);
  gpu::Command command{nullptr, dispatch.grid, {}};
  OPKILN_TRY(pipelines->find(dispatch, command.pipeline));
  for (const Argument& argument : dispatch.arguments) {
    if (argument.tensor != nullptr) join(Bytes(*argument.tensor));
    command.bindings.push_back(
        {argument.tensor != nullptr ? argument.tensor->data : nullptr, argument.bits});
  }
  commands_.push_back(std::move(command));
  return Status::success();
}

// Metal wraps only whole pages. Those around a tensor are mapped, since part of each is in use.
void CommandList::join(const Bytes& bytes) {
  static const auto page = static_cast<int64_t>(sysconf(_SC_PAGESIZE));
  if (bytes.begin == bytes.end) return;
  char* first = bytes.begin - reinterpret_cast<uintptr_t>(bytes.begin) % page;
  pages_.push_back({first, static_cast<size_t>(round_up(bytes.end - first, page))});
}

Status CommandList::submit() {
  std::vector<gpu::Pages> ranges = std::exchange(pages_, {});
  std::vector<gpu::Command> commands = std::exchange(commands_, {});
  if (commands.empty()) return Status::success();
  Buffers wanted;
  for (const auto& [first, bytes] : join_overlapping(std::move(ranges))) {
    if (auto known = buffers_.extract({first, bytes})) {
      wanted.insert(std::move(known));
    } else {
      wanted.emplace(std::pair(first, bytes), Buffer(nullptr, gpu::release));
    }
  }
  buffers_ = std::move(wanted);
  for (gpu::Command& command : commands) {
    for (gpu::Binding& binding : command.bindings) {
      auto* address = static_cast<char*>(binding.buffer);
      if (address == nullptr) continue;
      auto& [range, buffer] = *std::prev(buffers_.upper_bound({address, SIZE_MAX}));
      if (buffer == nullptr) {
        OPKILN_TRY(gpu::wrap({range.first, range.second}, binding.buffer));
        buffer.reset(binding.buffer);
      }
      binding = {buffer.get(), address - range.first};
    }
  }
  return gpu::submit(commands);
}

void CommandList::clear() {
  pages_.clear();
  commands_.clear();
}

}  // namespace opkiln::metal
