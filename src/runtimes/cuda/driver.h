// The CUDA driver, which is opened when a program first needs it. So this builds with no toolkit,
// and loads with no driver. Op libraries bring their own CUDA runtime, which uses the same context.
#pragma once

#include <cstddef>

#include "opkiln/status.h"

// Each function's name and parameters. tests/cpp/support/cuda_driver.cpp holds them to cuda.h.
#define OPKILN_CUDA_DRIVER(F)                                       \
  F(cuInit, unsigned)                                               \
  F(cuGetErrorString, int, const char**)                            \
  F(cuDeviceGet, int*, int)                                         \
  F(cuDeviceGetAttribute, int*, int, int)                           \
  F(cuDevicePrimaryCtxRetain, void**, int)                          \
  F(cuCtxPushCurrent_v2, void*)                                     \
  F(cuCtxPopCurrent_v2, void**)                                     \
  F(cuMemAlloc_v2, void**, size_t)                                  \
  F(cuMemFree_v2, void*)                                            \
  F(cuMemAllocHost_v2, void**, size_t)                              \
  F(cuMemFreeHost, void*)                                           \
  F(cuMemcpyAsync, void*, const void*, size_t, void*)               \
  F(cuMemsetD8Async, void*, unsigned char, size_t, void*)           \
  F(cuStreamCreate, void**, unsigned)                               \
  F(cuStreamDestroy_v2, void*)                                      \
  F(cuStreamSynchronize, void*)                                     \
  F(cuEventCreate, void**, unsigned)                                \
  F(cuEventDestroy_v2, void*)                                       \
  F(cuEventRecord, void*, void*)                                    \
  F(cuEventSynchronize, void*)                                      \
  F(cuStreamBeginCapture_v2, void*, int)                            \
  F(cuStreamEndCapture, void*, void**)                              \
  F(cuGraphInstantiateWithFlags, void**, void*, unsigned long long) \
  F(cuGraphDestroy, void*)                                          \
  F(cuGraphExecDestroy, void*)                                      \
  F(cuGraphLaunch, void*, void*)

namespace opkiln::cuda {

inline constexpr int kComputeCapabilityMajor = 75;
inline constexpr unsigned kNonBlockingStream = 1;
inline constexpr unsigned kUntimedEvent = 2;
inline constexpr int kThreadLocalCapture = 1;

// Each returns 0, or the number of an error.
struct Driver {
#define OPKILN_DECLARE(name, ...) int (*name)(__VA_ARGS__) = nullptr;
  OPKILN_CUDA_DRIVER(OPKILN_DECLARE)
#undef OPKILN_DECLARE
};

// Null if the first GPU can run opkiln's kernels. Only then may the rest of this file be used.
const char* why_unavailable();

const Driver& driver();

// `action` completes "can't ...".
Status check(int result, const char* action);

// While one exists, the first GPU is this thread's.
class CurrentGpu {
 public:
  CurrentGpu();
  ~CurrentGpu();
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;

  Status status() const { return check(result_, "start the GPU"); }

 private:
  int result_;
};

// Frees an object of the driver's, from any thread.
template <int (*Driver::*Free)(void*)>
struct Release {
  void operator()(void* object) const {
    const CurrentGpu gpu;
    (driver().*Free)(object);
  }
};

}  // namespace opkiln::cuda
