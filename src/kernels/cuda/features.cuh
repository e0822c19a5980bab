#pragma once

#include "opkiln/cuda.cuh"

namespace opkiln::cuda {

inline constexpr int kMostClusterBlocks = 8;

// What kernels may use: the GPU has it, this build has code for it, and no switch forbids it.
struct Features {
  Gpu gpu;
  bool hopper = false;       // wgmma, tensor copies and clusters.
  bool early_start = false;  // For Launch::starts_early.
  // On Hopper, [b - 1][n - 1] is how many clusters of n blocks run at once, if a multiprocessor
  // holds b blocks. It differs from card to card, as their disabled multiprocessors do.
  int resident_clusters[2][kMostClusterBlocks] = {};
};

// The most shared memory that each of several blocks on one multiprocessor can have.
inline int shared_bytes_each(const Gpu& gpu, int blocks) {
  constexpr int kReservedPerBlock = 1024;
  return (gpu.shared_bytes + kReservedPerBlock) / blocks - kReservedPerBlock;
}

// For the current device. OPKILN_CUDA_ISA and OPKILN_CUDA_PDL are read on the first call.
Status current_features(Features& features);

// One call's share of the GPU.
struct Queue {
  Context& context;
  Features features;

  // For kernels that call await_earlier_kernels().
  template <class... Parameters, class... Args>
  Status launch(Launch shape, void (*kernel)(Parameters...), const Args&... args) const {
    shape.starts_early = features.early_start;
    return cuda::launch(context, shape, kernel, args...);
  }
};

// The kernel behind may start once every block has called this or ended.
__device__ inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A kernel that starts early may only prefetch before this: the one ahead may still be writing.
// A long kernel passes false, and admits the next when it nears its end.
__device__ inline void await_earlier_kernels([[maybe_unused]] bool admits_next = true) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (admits_next) admit_next_kernel();
#endif
}

// Prefetches a range, with ends that are multiples of 16, into L2. L2 is coherent, so this is never
// stale.
__device__ inline void prefetch([[maybe_unused]] const void* data, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data), "r"(bytes));
#endif
}

}  // namespace opkiln::cuda
