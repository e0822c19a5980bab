#pragma once

#include <algorithm>
#include <atomic>
#include <cinttypes>
#include <cstdint>

#include "opkiln/isa.h"
#include "opkiln/status.h"

namespace opkiln {

namespace metal {
class Encoder;
}

// What a kernel borrows from the runtime for one call: threads or a stream, and scratch memory.
class Context {
 public:
  static constexpr int64_t kScratchAlignment = 64;

  // The most workers that parallel_for will use.
  virtual int threads() const = 0;

  // The runtime's current cudaStream_t in a CUDA kernel, whose device is already current.
  virtual void* stream() const = 0;

  // Tells the runtime how many rows the kernel wrote to the outputs declared with at_most().
  virtual void set_count(int64_t rows) = 0;

  // Points `buffer` at `count` uninitialized values on the kernel's device, which last until the
  // kernel returns (on a GPU, until its stream gets there). Call it outside parallel_for.
  template <class T>
  Status scratch(T*& buffer, int64_t count) {
    static_assert(alignof(T) <= kScratchAlignment);
    constexpr int64_t kSize = sizeof(T);
    const bool fits = count >= 0 && count < INT64_MAX / 2 / kSize;
    buffer = fits ? static_cast<T*>(borrow(std::max<int64_t>(count * kSize, 1))) : nullptr;
    OPKILN_REQUIRE(buffer != nullptr,
                   "out of memory for %" PRId64 " x %" PRId64 " bytes of scratch", count, kSize);
    return Status::success();
  }

  // Calls body(block, worker) for each block in [0, blocks). `worker` is below threads(), and no
  // two calls with the same one overlap. Workers claim blocks as they finish, so results must not
  // depend on which worker ran a block.
  template <class Body>
  void parallel_for(int64_t blocks, const Body& body) {
    const int workers = blocks <= 1 ? 1 : static_cast<int>(std::min<int64_t>(blocks, threads()));
    if (workers == 1) {
      for (int64_t block = 0; block < blocks; ++block) body(block, 0);
      return;
    }
    struct Job {
      const Body& body;
      int64_t blocks;
      alignas(64) std::atomic<int64_t> next;
    } job{body, blocks, {0}};
    run_workers(workers, &job, [](void* data, int worker) {
      Job& shared = *static_cast<Job*>(data);
      for (;;) {
        const int64_t block = shared.next.fetch_add(1, std::memory_order_relaxed);
        if (block >= shared.blocks) return;
        shared.body(block, worker);
      }
    });
  }

  // Calls body(begin, end) on pieces of [0, count) of `grain` items each.
  template <class Body>
  void parallel_ranges(int64_t count, int64_t grain, const Body& body) {
    grain = std::max<int64_t>(grain, 1);
    parallel_for((count + grain - 1) / grain, [&](int64_t block, int /*worker*/) {
      body(block * grain, std::min(count, (block + 1) * grain));
    });
  }

 protected:
  using Work = void (*)(void* data, int worker);

  ~Context() = default;

  // Returns null when memory is short.
  virtual void* borrow(int64_t bytes) = 0;

  // Runs `work` on one to `workers` threads, each with its own number, and waits for them.
  virtual void run_workers(int workers, void* data, Work work) = 0;

 public:
  // The runtime's Metal stream, or null. Kernels reach it through opkiln/metal.h.
  virtual metal::Encoder* metal_encoder() { return nullptr; }

  // The highest instruction set that this call may use.
  virtual Isa isa() const = 0;
};

}  // namespace opkiln
