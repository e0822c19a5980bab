#include "runtimes/cuda/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cinttypes>
#include <cstring>
#include <utility>

#include "runtimes/cuda/driver.h"

namespace opkiln::cuda {
namespace {

constexpr int64_t kAlignment = 256;  // As the driver's own allocations have.
constexpr int64_t kBlockBytes = int64_t{2} << 20;

// CU_STREAM_PER_THREAD. The default stream would wait for all of an app's own work.
void* own_stream() { return reinterpret_cast<void*>(2); }  // NOLINT(performance-no-int-to-ptr)

template <int (*Driver::*Free)(void*)>
Status allocate_by(int (*function)(void**, size_t), const char* place, int64_t bytes,
                   const char* purpose, Memory& memory) {
  const CurrentGpu gpu;
  OPKILN_TRY(gpu.status());
  void* data = nullptr;
  const Status status = check(function(&data, std::max<int64_t>(bytes, 1)), "allocate");
  OPKILN_REQUIRE(status.ok(), "%s, for %" PRId64 " bytes of %s %s", status.message(), bytes,
                 purpose, place);
  memory = {{data, Release<Free>()}, static_cast<char*>(data), bytes};
  return status;
}

Status finish(int result, const char* action) {
  return check(result != 0 ? result : driver().cuStreamSynchronize(own_stream()), action);
}

}  // namespace

Status allocate(Device device, int64_t bytes, const char* purpose, Memory& memory) {
  memory = {};
  if (device == Device::kCuda) {
    return allocate_by<&Driver::cuMemFree_v2>(driver().cuMemAlloc_v2, "on the GPU", bytes, purpose,
                                              memory);
  }
  const auto size = static_cast<size_t>(std::max<int64_t>(bytes, 1));
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  OPKILN_REQUIRE(data != MAP_FAILED, "can't allocate: out of memory, for %" PRId64 " bytes of %s",
                 bytes, purpose);
  memory = {{data, [size](void* start) { munmap(start, size); }}, static_cast<char*>(data), bytes};
  return Status::success();
}

Status allocate_pinned(int64_t bytes, const char* purpose, Memory& memory) {
  memory = {};
  return allocate_by<&Driver::cuMemFreeHost>(driver().cuMemAllocHost_v2, "in pinned memory", bytes,
                                             purpose, memory);
}

Status copy(Device device, void* target, const void* source, int64_t bytes) {
  if (bytes == 0) return Status::success();
  if (device == Device::kCpu) {
    std::memcpy(target, source, bytes);
    return Status::success();
  }
  const CurrentGpu gpu;
  OPKILN_TRY(gpu.status());
  return finish(driver().cuMemcpyAsync(target, source, bytes, own_stream()), "copy on the GPU");
}

Status clear_on_gpu(const Memory& memory) {
  if (memory.bytes == 0) return Status::success();
  const CurrentGpu gpu;
  OPKILN_TRY(gpu.status());
  return finish(driver().cuMemsetD8Async(memory.data, 0, memory.bytes, own_stream()),
                "clear memory on the GPU");
}

char* Scratch::take(int64_t bytes) {
  const int64_t size = round_up(bytes, kAlignment);
  const int64_t capacity = blocks_.empty() ? 0 : blocks_.back().bytes;
  if (blocks_.empty() || size > capacity - used_) {
    Memory block;
    const int64_t length = round_up(capacity + size + 1, kBlockBytes);
    if (!allocate(device_, length, "scratch", block).ok()) return nullptr;
    blocks_.push_back(std::move(block));
    used_ = 0;
  }
  return blocks_.back().data + std::exchange(used_, used_ + size);
}

bool Scratch::trim() {
  if (blocks_.size() <= 1) return false;
  blocks_.erase(blocks_.begin(), blocks_.end() - 1);
  return true;
}

}  // namespace opkiln::cuda
