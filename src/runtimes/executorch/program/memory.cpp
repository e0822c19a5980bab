#include "runtimes/executorch/program/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>

namespace opkiln::executorch_runtime {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
// XNNPACK's kernels read a little past the end of a tensor.
constexpr size_t kSlack = 128;

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

}  // namespace

Pages::Pages(size_t size) : size_(size) {
  if (size > SIZE_MAX - kSlack) throw std::bad_alloc();
  map(size + kSlack, MAP_ANONYMOUS, -1, 0);
}

Pages::Pages(int file, uint64_t offset, size_t size) : size_(size) {
  const size_t lead = offset % sysconf(_SC_PAGESIZE);
  map(std::max<size_t>(lead + size, 1), 0, file, offset - lead);
  data_ += lead;
}

void Pages::map(size_t length, int flags, int file, uint64_t offset) {
  void* start = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | flags, file,
                     static_cast<off_t>(offset));
  if (start == MAP_FAILED) throw std::bad_alloc();
  mapping_ = {start, Unmap{length}};
  data_ = static_cast<uint8_t*>(start);
}

void Pages::Unmap::operator()(void* start) const { munmap(start, size); }

// These two are only advice: where it is refused, pages come one by one as they are touched.
void Pages::prefer_huge_pages() const {
#if defined(MADV_HUGEPAGE)
  madvise(mapping_.get(), mapping_.get_deleter().size, MADV_HUGEPAGE);
#endif
}

void Pages::populate() const {
#if defined(MADV_POPULATE_READ)
  madvise(mapping_.get(), mapping_.get_deleter().size, MADV_POPULATE_READ);
#else
  madvise(mapping_.get(), mapping_.get_deleter().size, MADV_WILLNEED);
#endif
}

void* ScratchAllocator::allocate(size_t size, size_t alignment) {
  if (!isPowerOf2(alignment) || size > SIZE_MAX / 8 || alignment > SIZE_MAX / 8) return nullptr;
  const size_t capacity = blocks_.empty() ? 0 : blocks_.back().size();
  if (used_ + alignment + size > capacity) {
    try {
      const size_t length = round_up(capacity + alignment + size + kSlack, kHugePage);
      blocks_.emplace_back(length - kSlack).prefer_huge_pages();
    } catch (const std::bad_alloc&) {
      return nullptr;
    }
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

}  // namespace opkiln::executorch_runtime
