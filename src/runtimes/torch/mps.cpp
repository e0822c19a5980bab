#include "runtimes/torch/mps.h"

#include <torch/csrc/inductor/aoti_torch/c/shim_mps.h>

#include <cinttypes>
#include <cstring>

#include "runtimes/metal/gpu.h"
#include "runtimes/metal/pipeline_cache.h"

// Only PyTorch's builds for macOS define these.
#pragma weak aoti_torch_mps_create_shader_library
#pragma weak aoti_torch_mps_get_kernel_function
#pragma weak aoti_torch_mps_run_command_block
#pragma weak aoti_torch_mps_start_encoding
#pragma weak aoti_torch_mps_set_arg_tensor
#pragma weak aoti_torch_mps_set_arg_int
#pragma weak aoti_torch_mps_dispatch_array_with_group_size

namespace opkiln::torch_runtime {
namespace {

using Function = AOTIMetalKernelFunctionHandle;
using Library = AOTIMetalShaderLibraryHandle;
using metal::detail::Dispatch;

Status compile(const metal::Shader& shader, Library& library) {
#if defined(OPKILN_SEES_METAL)
  // PyTorch also runs on GPUs without SIMD-group matrices, such as a virtual machine's.
  const char* reason = metal::gpu::why_unavailable();
  OPKILN_REQUIRE(reason == nullptr, "%s; move the tensors to the CPU", reason);
#endif
  OPKILN_REQUIRE(aoti_torch_mps_create_shader_library(shader.text, &library) == 0,
                 "PyTorch can't compile %s for this GPU", shader.file);
  return Status::success();
}

Status link(Library library, const char* kernel, Function& function) {
  OPKILN_REQUIRE(aoti_torch_mps_get_kernel_function(library, kernel, &function) == 0,
                 "PyTorch can't make a Metal pipeline for %s", kernel);
  return Status::success();
}

// Runs on the stream's serial queue, which keeps other threads off the encoder meanwhile.
Status encode(Function function, const Dispatch& dispatch) {
  OPKILN_REQUIRE(aoti_torch_mps_start_encoding(function) == 0,
                 "PyTorch's MPS stream has no encoder for %s", dispatch.function);
  unsigned index = 0;
  for (const metal::Argument& argument : dispatch.arguments) {
    // PyTorch adds a tensor's storage offset itself.
    const AOTITorchError error =
        argument.tensor == nullptr
            ? aoti_torch_mps_set_arg_int(function, index, argument.bits)
            : aoti_torch_mps_set_arg_tensor(function, index,
                                            static_cast<AtenTensorHandle>(argument.tensor->handle));
    OPKILN_REQUIRE(error == 0, "PyTorch can't bind argument %u of %s", index, dispatch.function);
    ++index;
  }
  const auto& [groups, threads] = dispatch.grid;
  const uint64_t group[] = {static_cast<uint64_t>(threads.x), static_cast<uint64_t>(threads.y),
                            static_cast<uint64_t>(threads.z)};
  // PyTorch's grid counts threads, not groups.
  const uint64_t grid[] = {groups.x * group[0], groups.y * group[1], groups.z * group[2]};
  OPKILN_REQUIRE(aoti_torch_mps_dispatch_array_with_group_size(function, grid, 3, group, 3) == 0,
                 "this GPU can't run %s with %" PRIu64 " threads in a group", dispatch.function,
                 group[0] * group[1] * group[2]);
  return Status::success();
}

}  // namespace

metal::Encoder* MpsEncoder::if_available() {
  return aoti_torch_mps_run_command_block != nullptr ? this : nullptr;
}

Status MpsEncoder::allocate(TensorView& view) {
  OPKILN_REQUIRE(scratch_.emplace_back(torch_runtime::allocate(view)) != nullptr,
                 "out of memory for %" PRId64 " elements of scratch", view.numel());
  return Status::success();
}

Status MpsEncoder::dispatch(const Dispatch& dispatch) {
  static auto* pipelines = new metal::PipelineCache<Library, Function>(compile, link);
  Function function = nullptr;
  OPKILN_TRY(pipelines->find(dispatch, function));
  struct Block {
    const Dispatch& dispatch;
    Status status;
  } block{dispatch, Status::success()};
  const auto run = [](Function current, void* opaque) {
    Block& shared = *static_cast<Block*>(opaque);
    shared.status = encode(current, shared.dispatch);
  };
  OPKILN_REQUIRE(aoti_torch_mps_run_command_block(function, run, &block) == 0,
                 "PyTorch's MPS stream refuses %s", dispatch.function);
  return block.status;
}

Status MpsEncoder::read(const TensorView& view, void* values) {
  TensorView copy = view;
  copy.device = Device::kCpu;
  const Tensor tensor = torch_runtime::allocate(copy);
  OPKILN_REQUIRE(
      tensor && aoti_torch_copy_(tensor.get(), static_cast<AtenTensorHandle>(view.handle), 0) == 0,
      "can't copy a result from the GPU");
  std::memcpy(values, copy.data, size_of(view.dtype));
  return Status::success();
}

}  // namespace opkiln::torch_runtime
