#pragma once

#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "core/frame.h"
#include "runtimes/metal/gpu.h"

namespace opkiln::metal {

struct Bytes {
  char* begin;
  char* end;

  explicit Bytes(const TensorView& view);
  Bytes(char* begin, char* end) : begin(begin), end(end) {}
};

// The op's Metal kernel, if this machine has a GPU that can run it on these arguments.
const opkiln::detail::KernelSpec* find_kernel(const core::Operator& op, core::Frame& frame);

// Launches on tensors in the CPU's memory. They are only recorded, and then submitted together.
class CommandList {
 public:
  Status add(const detail::Dispatch& dispatch);

  // Makes this one buffer in the next submission, whichever parts of it the launches use.
  void join(const Bytes& bytes);

  // Waits for the GPU. Mapping memory is slow, so a buffer stays for as long as each submission's
  // launches give the same one again. Its memory must stay too.
  Status submit();

  // Forgets the launches.
  void clear();

 private:
  using Buffer = std::unique_ptr<void, void (*)(void*)>;
  using Buffers = std::map<std::pair<char*, size_t>, Buffer>;

  std::vector<gpu::Pages> pages_;
  std::vector<gpu::Command> commands_;  // Here a binding's `buffer` is its tensor's address.
  Buffers buffers_;
};

}  // namespace opkiln::metal
