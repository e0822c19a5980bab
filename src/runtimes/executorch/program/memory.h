// Where a program's weights, planned tensors and scratch live.
#pragma once

#include <executorch/runtime/core/memory_allocator.h>

#include <memory>
#include <string_view>
#include <vector>

namespace opkiln::executorch_runtime {

// Memory straight from the system, which takes up no room until it is used. If the system refuses
// it, the constructors throw std::bad_alloc.
class Pages {
 public:
  // Zeroed.
  explicit Pages(size_t size);
  // A private map of a part of a file.
  Pages(int file, uint64_t offset, size_t size);

  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }
  std::string_view bytes() const { return {reinterpret_cast<const char*>(data_), size_}; }

  // Streaming through small pages loses bandwidth to TLB misses, most of all in a virtual machine.
  void prefer_huge_pages() const;
  // Maps a file's pages in at once, which is several times quicker than a fault for each.
  void populate() const;

 private:
  struct Unmap {
    size_t size;
    void operator()(void* start) const;
  };

  void map(size_t length, int flags, int file, uint64_t offset);

  std::unique_ptr<void, Unmap> mapping_{nullptr, Unmap{0}};
  uint8_t* data_ = nullptr;
  size_t size_;
};

// Keeps its memory from one kernel to the next, where malloc would return it to the system.
class ScratchAllocator final : public ::executorch::runtime::MemoryAllocator {
 public:
  ScratchAllocator() : MemoryAllocator(0, nullptr) {}

  void* allocate(size_t size, size_t alignment) override;
  void reset() override;

 private:
  std::vector<Pages> blocks_;  // The last is the one in use, and the largest.
  size_t used_ = 0;
};

}  // namespace opkiln::executorch_runtime
