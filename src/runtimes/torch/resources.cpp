#include "runtimes/torch/resources.h"

#include <dlfcn.h>

namespace opkiln::torch_runtime {
namespace {

// Looked up at run time, so that one adapter serves PyTorch builds with and without CUDA.
bool current_cuda_stream(int32_t device_index, void*& stream) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto getter = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
    return reinterpret_cast<Getter>(
        library == nullptr ? nullptr : dlsym(library, "aoti_torch_get_current_cuda_stream"));
  }();
  return getter != nullptr && getter(device_index, &stream) == 0;
}

}  // namespace

Resources::~Resources() {
  if (guard_ != nullptr) aoti_torch_delete_device_guard(guard_);
}

// Read once, so that scratch sized by it still fits if another thread changes the setting.
int Resources::threads() const {
  if (threads_ == 0) {
    uint32_t count = 1;
    threads_ = torch_get_num_threads(&count) == 0 ? std::max(static_cast<int>(count), 1) : 1;
  }
  return threads_;
}

Status Resources::enter_device(const TensorView& view) {
  device_ = view.device;
  device_index_ = view.device_index;
  if (device_ != Device::kCuda || guard_ != nullptr) return Status::success();
  OPKILN_REQUIRE(aoti_torch_create_device_guard(device_index_, &guard_) == 0 &&
                     current_cuda_stream(device_index_, stream_),
                 "can't get PyTorch's stream for cuda:%d", device_index_);
  return Status::success();
}

void* Resources::borrow(int64_t bytes) {
  bytes = round_up(bytes, Context::kScratchAlignment);
  if (device_ == Device::kCpu && inline_used_ + bytes <= kInlineBytes) {
    inline_used_ += bytes;
    return inline_scratch_ + inline_used_ - bytes;
  }
  TensorView view;
  view.dtype = DType::kUInt8;
  view.device = device_;
  view.device_index = device_index_;
  view.rank = 1;
  view.sizes[0] = bytes;
  view.strides[0] = 1;
  return scratch_.emplace_back(allocate(view)) != nullptr ? view.data : nullptr;
}

void Resources::release_scratch() {
  scratch_.clear();
  inline_used_ = 0;
}

void Resources::run_workers(int workers, void* data, Work work) {
  struct Task {
    void* data;
    Work work;
  } task{data, work};
  const auto run = [](int64_t begin, int64_t /*end*/, void* opaque) {
    const Task& shared = *static_cast<Task*>(opaque);
    shared.work(shared.data, static_cast<int>(begin));
  };
  // One worker claims whatever blocks are left, so the job is finished even if the pool fails.
  if (torch_parallel_for(0, workers, 1, run, &task) != 0) work(data, 0);
}

}  // namespace opkiln::torch_runtime
