#include "kernels/cpu/fresh_pages.h"

#if defined(__linux__)
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace opkiln::cpu {

#if defined(MADV_POPULATE_WRITE)

namespace {

// Allocators recycle smaller blocks.
constexpr int64_t kFewestBytes = 4 << 20;
// From here malloc gives a block a mapping of its own, so advice about it ends with the tensor.
constexpr int64_t kFewestBytesForHugePages = 32 << 20;
constexpr int64_t kFewestBytesForACall = 16 << 10;

char* start_of_page(const TensorView& output, int64_t element) {
  char* address = output.as<char>() + element * size_of(output.dtype);
  return address - reinterpret_cast<uintptr_t>(address) % getpagesize();
}

}  // namespace

FreshPages::FreshPages(const TensorView& output) : output_(output) {
  unsigned char state = 0;
  const int64_t bytes = output.numel() * size_of(output.dtype);
  are_fresh_ = bytes >= kFewestBytes &&
               mincore(start_of_page(output, output.numel() / 2), 1, &state) == 0 && state % 2 == 0;
  if (are_fresh_ && bytes >= kFewestBytesForHugePages) {
    char* begin = start_of_page(output, 0);
    madvise(begin, start_of_page(output, output.numel()) - begin, MADV_HUGEPAGE);
  }
}

void FreshPages::map(int64_t first, int64_t count) const {
  if (!are_fresh_ || count * size_of(output_.dtype) < kFewestBytesForACall) return;
  char* begin = start_of_page(output_, first);
  madvise(begin, start_of_page(output_, first + count - 1) + 1 - begin, MADV_POPULATE_WRITE);
}

#else

FreshPages::FreshPages(const TensorView& output) : output_(output) {}

void FreshPages::map(int64_t /*first*/, int64_t /*count*/) const {}

#endif

void FreshPages::map_all(Context& context) const {
  if (!are_fresh_) return;
  context.parallel_ranges(output_.numel(), 1 << 20,
                          [&](int64_t begin, int64_t end) { map(begin, end - begin); });
}

}  // namespace opkiln::cpu
