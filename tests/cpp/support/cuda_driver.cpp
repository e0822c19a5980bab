// Holds the delegate's declarations of the CUDA driver to NVIDIA's own. It is only compiled.
#include <cuda.h>

#include <type_traits>

#include "runtimes/cuda/driver.h"

namespace opkiln::cuda {

// Handles and device addresses are all void* there, and enumerations are int.
template <class Ours, class Theirs>
constexpr bool is_alike() {
  if constexpr (std::is_same_v<Ours, void**>) {
    return std::is_pointer_v<Theirs> && sizeof(std::remove_pointer_t<Theirs>) == sizeof(void*);
  } else {
    return sizeof(Ours) == sizeof(Theirs);
  }
}

template <class... Ours, class... Theirs>
constexpr bool are_alike(int (*)(Ours...), CUresult (*)(Theirs...)) {
  return (is_alike<Ours, Theirs>() && ...);
}

#define OPKILN_COMPARE(name, ...) static_assert(are_alike(Driver().name, ::name));
OPKILN_CUDA_DRIVER(OPKILN_COMPARE)

static_assert(kComputeCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(kNonBlockingStream == CU_STREAM_NON_BLOCKING);
static_assert(kUntimedEvent == CU_EVENT_DISABLE_TIMING);
static_assert(kThreadLocalCapture == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);

}  // namespace opkiln::cuda
