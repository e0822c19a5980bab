// Memory on the GPU or on the CPU, since a program for CUDA may run on either.
#pragma once

#include <memory>
#include <vector>

#include "opkiln/status.h"
#include "opkiln/tensor_view.h"

namespace opkiln::cuda {

struct Memory {
  std::shared_ptr<void> owner;
  char* data = nullptr;
  int64_t bytes = 0;
};

inline int64_t bytes_of(const TensorView& view) { return view.numel() * size_of(view.dtype); }

inline TensorView placed(TensorView view, Device device, void* data) {
  view.device = device;
  view.data = data;
  return view;
}

// `purpose` completes "... bytes of". On the CPU it is zeroed, and takes no room until it is used.
Status allocate(Device device, int64_t bytes, const char* purpose, Memory& memory);

// On the CPU, where the GPU can write to it directly.
Status allocate_pinned(int64_t bytes, const char* purpose, Memory& memory);

// These two wait for the GPU, if `device` is that. A copy may then have either end on the CPU.
Status copy(Device device, void* target, const void* source, int64_t bytes);
Status clear_on_gpu(const Memory& memory);

// What kernels borrow. A block stays where it is, since pending or recorded launches may use it.
class Scratch {
 public:
  explicit Scratch(Device device) : device_(device) {}

  // Null when memory is short.
  char* take(int64_t bytes);
  void rewind() { used_ = 0; }
  // Frees all but the block that fits every call so far. Returns whether there were any.
  bool trim();

 private:
  Device device_;
  std::vector<Memory> blocks_;  // The last is in use, and the largest.
  int64_t used_ = 0;
};

}  // namespace opkiln::cuda
