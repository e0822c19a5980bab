// Hopper's asynchronous products. A warpgroup, four warps, multiplies 64 rows held in its
// registers by Columns rows of 16 values in shared memory.
#pragma once

#include <cstdint>

#include "kernels/cuda/mma.cuh"

namespace opkiln::cuda {

// Describes rows of 128 bytes with the 128-byte swizzle, in blocks of eight that start at multiples
// of 1024. Adding n to the result moves it on by 16 n bytes.
__device__ inline uint64_t swizzled_rows(uint32_t address) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kBlockStride = uint64_t{1024 / 16} << 32;
  return kSwizzle128 | kBlockStride | (address & 0x3ffffU) >> 4;
}

// Keeps the compiler from moving work on a register across the fences below.
__device__ inline void pin(uint32_t& word) { asm volatile("" : "+r"(word)); }
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)); }

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most `Pending` committed batches are unfinished.
template <int Pending>
__device__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Inline assembly has no arrays, so each accumulator is named.
#define OPKILN_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define OPKILN_NAMES_16 OPKILN_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define OPKILN_NAMES_32                                                    \
  OPKILN_NAMES_16                                                          \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29" \
  ", %30, %31"
#define OPKILN_NAMES_48                                                    \
  OPKILN_NAMES_32                                                          \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45" \
  ", %46, %47"
#define OPKILN_NAMES_64                                                    \
  OPKILN_NAMES_48                                                          \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61" \
  ", %62, %63"
#define OPKILN_NAMES_128                                                                 \
  OPKILN_NAMES_64                                                                        \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77"               \
  ", %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91"               \
  ", %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, %104, %105"         \
  ", %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119" \
  ", %120, %121, %122, %123, %124, %125, %126, %127"
#define OPKILN_SUMS_4(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define OPKILN_SUMS_8(at) OPKILN_SUMS_4(at), OPKILN_SUMS_4(at + 4)
#define OPKILN_SUMS_16(at) OPKILN_SUMS_8(at), OPKILN_SUMS_8(at + 8)
#define OPKILN_SUMS_32(at) OPKILN_SUMS_16(at), OPKILN_SUMS_16(at + 16)
#define OPKILN_SUMS_48(at) OPKILN_SUMS_32(at), OPKILN_SUMS_16(at + 32)
#define OPKILN_SUMS_64(at) OPKILN_SUMS_32(at), OPKILN_SUMS_32(at + 32)
#define OPKILN_SUMS_128(at) OPKILN_SUMS_64(at), OPKILN_SUMS_64(at + 64)
#define OPKILN_WGMMA_OF(type, columns, count, operands)                              \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type \
               " {" OPKILN_NAMES_##count "}, " operands ", 1, 1, 1, 0;"              \
               : OPKILN_SUMS_##count(0)                                              \
               : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "l"(b))
#define OPKILN_WGMMA(columns, count, operands)                                \
  template <class T>                                                          \
  __device__ void wgmma(float(&sums)[count], const Fragment& a, uint64_t b) { \
    if constexpr (kIsHalf<T>) {                                               \
      OPKILN_WGMMA_OF("f16", columns, count, operands);                       \
    } else {                                                                  \
      OPKILN_WGMMA_OF("bf16", columns, count, operands);                      \
    }                                                                         \
  }

// Each four sums are laid out as those of mma(), for the next eight columns.
OPKILN_WGMMA(16, 8, "{%8, %9, %10, %11}, %12")
OPKILN_WGMMA(32, 16, "{%16, %17, %18, %19}, %20")
OPKILN_WGMMA(64, 32, "{%32, %33, %34, %35}, %36")
OPKILN_WGMMA(96, 48, "{%48, %49, %50, %51}, %52")
OPKILN_WGMMA(128, 64, "{%64, %65, %66, %67}, %68")
OPKILN_WGMMA(256, 128, "{%128, %129, %130, %131}, %132")

}  // namespace opkiln::cuda
