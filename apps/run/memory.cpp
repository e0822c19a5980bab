#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>

namespace opkiln::run {
namespace {

namespace et = ::executorch::runtime;

constexpr size_t kHugePage = size_t{2} << 20;

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// Only advice: where it is refused, pages come one by one as they are touched.
void advise(const void* data, size_t size, int advice) {
  const size_t lead = reinterpret_cast<uintptr_t>(data) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<char*>(static_cast<const char*>(data)) - lead, lead + size, advice);
}

// Streaming through small pages loses bandwidth to TLB misses, most of all in a virtual machine.
void prefer_huge_pages([[maybe_unused]] const void* data, [[maybe_unused]] size_t size) {
#if defined(MADV_HUGEPAGE)
  advise(data, size, MADV_HUGEPAGE);
#endif
}

}  // namespace

Pages::Pages(size_t size) : data_(nullptr, Unmap{0}) {
  const size_t length = std::max<size_t>(size, 1);
  void* data = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data != MAP_FAILED) data_ = {static_cast<uint8_t*>(data), Unmap{length}};
}

void Pages::Unmap::operator()(uint8_t* data) const { munmap(data, size); }

et::Result<et::FreeableBuffer> WeightLoader::load(size_t offset, size_t size,
                                                  const SegmentInfo& segment) const {
  et::Result<et::FreeableBuffer> bytes = file_.load(offset, size, segment);
  if (bytes.ok() && size > 0 && segment.segment_type == SegmentInfo::Type::Constant) {
    prefer_huge_pages(bytes->data(), size);
#if defined(MADV_POPULATE_READ)
    advise(bytes->data(), size, MADV_POPULATE_READ);
#else
    advise(bytes->data(), size, MADV_WILLNEED);
#endif
  }
  return bytes;
}

PlannedMemory::PlannedMemory(const et::MethodMeta& method) {
  for (size_t index = 0; index < method.num_memory_planned_buffers(); ++index) {
    const et::Result<int64_t> size = method.memory_planned_buffer_size(index);
    if (!size.ok() || *size < 0) throw std::bad_alloc();
    const Pages& buffer = buffers_.emplace_back(*size);
    if (buffer.data() == nullptr) throw std::bad_alloc();
    spans_.emplace_back(buffer.data(), *size);
  }
  allocator_ = std::make_unique<et::HierarchicalAllocator>(
      et::Span<et::Span<uint8_t>>(spans_.data(), spans_.size()));
}

void PlannedMemory::expect_full_use() const {
  for (const Pages& buffer : buffers_) prefer_huge_pages(buffer.data(), buffer.size());
}

void* ScratchAllocator::allocate(size_t size, size_t alignment) {
  if (!isPowerOf2(alignment) || size > SIZE_MAX / 8 || alignment > SIZE_MAX / 8) return nullptr;
  const size_t capacity = blocks_.empty() ? 0 : blocks_.back().size();
  if (used_ + alignment + size > capacity) {
    Pages block(round_up(capacity + alignment + size, kHugePage));
    if (block.data() == nullptr) return nullptr;
    prefer_huge_pages(block.data(), block.size());
    blocks_.push_back(std::move(block));
    used_ = 0;
  }
  uint8_t* start = alignPointer(blocks_.back().data() + used_, alignment);
  used_ = start + size - blocks_.back().data();
  return start;
}

void ScratchAllocator::reset() {
  if (blocks_.size() > 1) blocks_.erase(blocks_.begin(), blocks_.end() - 1);
  used_ = 0;
}

}  // namespace opkiln::run
