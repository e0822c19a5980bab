#include "runtimes/cuda/driver.h"

#include <dlfcn.h>

#include <atomic>

namespace opkiln::cuda {
namespace {

constexpr int kOldestMajor = 8;

Driver functions;
int device = 0;

template <class Function>
Status find(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  OPKILN_REQUIRE(function != nullptr, "the NVIDIA driver is too old to have %s", name);
  return Status::success();
}

Status open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  OPKILN_REQUIRE(library != nullptr, "there is no NVIDIA driver");
#define OPKILN_FIND(name, ...) OPKILN_TRY(find(library, #name, functions.name));
  OPKILN_CUDA_DRIVER(OPKILN_FIND)
#undef OPKILN_FIND
  OPKILN_TRY(check(functions.cuInit(0), "find a GPU"));
  OPKILN_TRY(check(functions.cuDeviceGet(&device, 0), "find a GPU"));
  int major = 0;
  OPKILN_TRY(check(functions.cuDeviceGetAttribute(&major, kComputeCapabilityMajor, device),
                   "describe the GPU"));
  OPKILN_REQUIRE(major >= kOldestMajor, "the GPU is older than sm_80");
  return Status::success();
}

// The context is kept for good, as the CUDA runtime keeps it. It takes memory, so a failure may
// pass.
int push_context() {
  static std::atomic<void*> kept = nullptr;
  void* context = kept;
  if (context == nullptr) {
    if (const int result = functions.cuDevicePrimaryCtxRetain(&context, device)) return result;
    kept = context;
  }
  return functions.cuCtxPushCurrent_v2(context);
}

}  // namespace

const char* why_unavailable() {
  static const Status kStatus = open_driver();
  return kStatus.ok() ? nullptr : kStatus.message();
}

const Driver& driver() { return functions; }

Status check(int result, const char* action) {
  if (result == 0) return Status::success();
  const char* text = nullptr;
  functions.cuGetErrorString(result, &text);
  return Status::error("can't %s: %s", action, text != nullptr ? text : "unknown CUDA error");
}

CurrentGpu::CurrentGpu() : result_(push_context()) {}

CurrentGpu::~CurrentGpu() {
  void* context = nullptr;
  if (result_ == 0) functions.cuCtxPopCurrent_v2(&context);
}

}  // namespace opkiln::cuda
