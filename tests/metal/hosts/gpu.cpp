// Stands in for gpu.cpp, and holds the ExecuTorch host to Metal's rules for wrapping memory.
#include "runtimes/metal/gpu.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <set>

#include "emulator/emulator.h"

namespace opkiln::metal::gpu {
namespace {

std::atomic<int> submissions;
std::atomic<int> wraps;

// Metal orders work by buffer, so it would miss a hazard between two that alias.
Status check_apart(const std::vector<Command>& commands) {
  std::set<const Pages*> buffers;
  for (const Command& command : commands) {
    for (const Binding& binding : command.bindings)
      buffers.insert(static_cast<Pages*>(binding.buffer));
  }
  buffers.erase(nullptr);
  for (const Pages* pages : buffers) {
    OPKILN_REQUIRE(msync(pages->first, pages->bytes, MS_ASYNC) == 0, "a page is not mapped");
    for (const Pages* other : buffers) {
      OPKILN_REQUIRE(other == pages || other->first + other->bytes <= pages->first ||
                         pages->first + pages->bytes <= other->first,
                     "two buffers share a page");
    }
  }
  return Status::success();
}

}  // namespace

const char* why_unavailable() { return nullptr; }

Status wrap(const Pages& pages, void*& buffer) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  OPKILN_REQUIRE(reinterpret_cast<uintptr_t>(pages.first) % page == 0 && pages.bytes % page == 0,
                 "Metal wraps only whole pages");
  ++wraps;
  buffer = new Pages(pages);
  return Status::success();
}

void release(void* buffer) { delete static_cast<Pages*>(buffer); }

Status compile(const Shader& shader, void*& library) {
  const emulator::Kernel* kernels = nullptr;
  OPKILN_TRY(emulator::compile(shader, kernels));
  library = const_cast<emulator::Kernel*>(kernels);
  return Status::success();
}

Status link(void* library, const char* kernel, void*& pipeline) {
  const emulator::Kernel* found = nullptr;
  OPKILN_TRY(emulator::link(static_cast<emulator::Kernel*>(library), kernel, found));
  pipeline = const_cast<emulator::Kernel*>(found);
  return Status::success();
}

Status submit(const std::vector<Command>& commands) {
  ++submissions;
  OPKILN_TRY(check_apart(commands));
  for (Command command : commands) {
    std::vector<emulator::Buffer> buffers;
    for (Binding& binding : command.bindings) {
      if (binding.buffer == nullptr) {
        buffers.push_back({&binding.offset, sizeof(binding.offset), true});
        continue;
      }
      const Pages& pages = *static_cast<Pages*>(binding.buffer);
      const auto offset = static_cast<size_t>(binding.offset);
      OPKILN_REQUIRE(offset < pages.bytes, "an offset is outside its buffer");
      buffers.push_back({pages.first + offset, pages.bytes - offset});
    }
    OPKILN_TRY(emulator::dispatch(*static_cast<emulator::Kernel*>(command.pipeline), command.grid,
                                  buffers));
  }
  return Status::success();
}

// Each is one wait for the GPU.
extern "C" OPKILN_EXPORT int mock_gpu_submissions() { return submissions; }
extern "C" OPKILN_EXPORT int mock_gpu_wraps() { return wraps; }

}  // namespace opkiln::metal::gpu
