#include "runtimes/torch/host.h"

#include <cinttypes>

#include "core/checks.h"

namespace opkiln::torch_runtime {

Status TorchHost::allocate_output(int index, TensorView& view) {
  tensors_[index] = allocate(view);
  OPKILN_REQUIRE(tensors_[index] != nullptr, "out of memory for the %" PRId64 " elements of %s",
                 view.numel(), op_.args[index].name);
  return Status::success();
}

Status TorchHost::shrink_output(int index, const TensorView& view) {
  AtenTensorHandle shrunk = nullptr;
  OPKILN_REQUIRE(aoti_torch__reinterpret_tensor(tensors_[index].get(), view.rank, view.sizes,
                                                view.strides, 0, &shrunk) == 0,
                 "can't resize %s", op_.args[index].name);
  tensors_[index].reset(shrunk);
  return Status::success();
}

Status TorchHost::make_contiguous(int index, TensorView& view) {
  auto* const source = static_cast<AtenTensorHandle>(view.handle);
  core::set_contiguous_strides(view);
  auto* const copy = keep(allocate(view));
  OPKILN_REQUIRE(copy != nullptr, "out of memory for a contiguous copy of %s",
                 op_.args[index].name);
  OPKILN_REQUIRE(aoti_torch_copy_(copy, source, 0) == 0, "can't make a contiguous copy of %s",
                 op_.args[index].name);
  return Status::success();
}

}  // namespace opkiln::torch_runtime
