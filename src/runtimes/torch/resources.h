// PyTorch's threads, stream and allocator, for one op's call or a whole graph's.
#pragma once

#include <vector>

#include "opkiln/context.h"
#include "runtimes/torch/tensors.h"

namespace opkiln::torch_runtime {

class Resources {
 public:
  using Work = void (*)(void* data, int worker);

  Resources() {}  // NOLINT(modernize-use-equals-default): that could zero the inline scratch.
  Resources(const Resources&) = delete;
  Resources& operator=(const Resources&) = delete;
  ~Resources();

  // Makes the device of `view` current, once.
  Status enter_device(const TensorView& view);

  int threads() const;
  void* stream() const { return stream_; }
  static void run_workers(int workers, void* data, Work work);

  // It lasts until release_scratch().
  void* borrow(int64_t bytes);
  void release_scratch();

 private:
  // Enough for the activations of one token, so that decoding allocates no scratch.
  static constexpr int64_t kInlineBytes = 32768;

  std::vector<Tensor> scratch_;
  Device device_ = Device::kCpu;
  int32_t device_index_ = 0;
  DeviceGuardHandle guard_ = nullptr;
  void* stream_ = nullptr;
  mutable int threads_ = 0;
  int64_t inline_used_ = 0;
  alignas(Context::kScratchAlignment) char inline_scratch_[kInlineBytes];
};

// A core::Host or a graph::Host that lends those.
template <class Host>
class Lending : public Host {
 public:
  int threads() const final { return resources_.threads(); }
  void* stream() const final { return resources_.stream(); }
  Status enter_device(const TensorView& view) final { return resources_.enter_device(view); }

 protected:
  ~Lending() = default;

  Resources& resources() { return resources_; }

 private:
  void* borrow(int64_t bytes) final { return resources_.borrow(bytes); }
  void run_workers(int workers, void* data, Resources::Work work) final {
    Resources::run_workers(workers, data, work);
  }

  Resources resources_;
};

}  // namespace opkiln::torch_runtime
