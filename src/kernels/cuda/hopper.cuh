// Hopper's tensor copies, the barriers that they signal, and clusters.
#pragma once

#include <cuda.h>  // For its types alone: nothing links to the driver.

#include <cstdint>

#include "kernels/cuda/mma.cuh"
#include "opkiln/status.h"

namespace opkiln::cuda {

// An array of three dimensions, innermost first, and the box that one copy takes from it.
// What a box has outside the array arrives as zeros.
struct BoxedArray {
  const void* data;   // A multiple of 16, as the strides are.
  uint64_t words[3];  // Sizes, the first in 4-byte words.
  uint32_t box[3];
  bool swizzled;  // As swizzled_rows() reads it.
};

Status make_tensor_map(const BoxedArray& array, CUtensorMap& map);

// Completes a phase after a number of arrivals, and of bytes announced with expect().
struct Barrier {
  uint64_t state;

  __device__ void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Counts as an arrival.
  __device__ void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  __device__ void await(int parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

__device__ inline void copy_box(void* shared, const CUtensorMap& map, int3 origin,
                                Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(shared)),
      "l"(&map), "r"(origin.x), "r"(origin.y), "r"(origin.z), "r"(shared_address(&barrier))
      : "memory");
}

__device__ inline void prefetch_box(const CUtensorMap& map, int3 origin) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(origin.x), "r"(origin.y), "r"(origin.z));
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Among the block's first `Threads` threads.
template <int Threads>
__device__ void sync_first() {
  asm volatile("bar.sync 1, %0;" ::"n"(Threads) : "memory");
}

// Among the cluster's threads that have not exited. It orders no memory.
__device__ inline void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// The same, and it shows each block's shared memory to the others. A full fence is much slower.
__device__ inline void sync_cluster() {
#if CUDART_VERSION >= 12080
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  meet_cluster();
#else
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
#endif
}

// What block `rank` of the cluster holds at this place in its shared memory.
__device__ inline float4 load_from_block(const float* shared, int rank) {
  float4 values;
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %4, %5;\n"
      "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote]; }"
      : "=f"(values.x), "=f"(values.y), "=f"(values.z), "=f"(values.w)
      : "r"(shared_address(shared)), "r"(rank));
  return values;
}

template <int Registers>
__device__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace opkiln::cuda
