// Where a program's weights, planned tensors and scratch live.
#pragma once

#include <executorch/extension/data_loader/mmap_data_loader.h>
#include <executorch/runtime/core/hierarchical_allocator.h>
#include <executorch/runtime/core/memory_allocator.h>
#include <executorch/runtime/executor/method_meta.h>

#include <memory>
#include <vector>

namespace opkiln::run {

// Zeroed memory that takes up no room until it is used. Null if the system refuses it.
class Pages {
 public:
  explicit Pages(size_t size);

  uint8_t* data() const { return data_.get(); }
  size_t size() const { return data_.get_deleter().size; }

 private:
  struct Unmap {
    size_t size;
    void operator()(uint8_t* data) const;
  };

  std::unique_ptr<uint8_t, Unmap> data_;
};

// Maps the weights in while loading, which is several times quicker than a fault for each page.
class WeightLoader final : public ::executorch::runtime::DataLoader {
 public:
  explicit WeightLoader(::executorch::extension::MmapDataLoader file) : file_(std::move(file)) {}

  ::executorch::runtime::Result<::executorch::runtime::FreeableBuffer> load(
      size_t offset, size_t size, const SegmentInfo& segment) const override;
  ::executorch::runtime::Error load_into(size_t offset, size_t size, const SegmentInfo& segment,
                                         void* buffer) const override {
    return file_.load_into(offset, size, segment, buffer);
  }
  ::executorch::runtime::Result<size_t> size() const override { return file_.size(); }

 private:
  ::executorch::extension::MmapDataLoader file_;
};

// A method's tensors. A KV cache costs only as much memory as the text has filled.
class PlannedMemory {
 public:
  // Throws std::bad_alloc.
  explicit PlannedMemory(const ::executorch::runtime::MethodMeta& method);

  ::executorch::runtime::HierarchicalAllocator* allocator() { return allocator_.get(); }

  // Gives that up for what is still unused, which is then a little quicker to read.
  void expect_full_use() const;

 private:
  std::vector<Pages> buffers_;
  std::vector<::executorch::runtime::Span<uint8_t>> spans_;
  std::unique_ptr<::executorch::runtime::HierarchicalAllocator> allocator_;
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

}  // namespace opkiln::run
