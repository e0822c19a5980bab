// Instructions that stay where they are written.
#pragma once

#include <cstdint>

#include "opkiln/simd.h"

namespace opkiln::cpu::OPKILN_SIMD {

// a * b + sum, in the register of `sum` and where it is written. GCC would gather each sum's chain
// in one place, and move sums from register to register.
template <class Vector>
OPKILN_ALWAYS_INLINE Vector fma_in_order(Vector a, Vector b, Vector sum) {
#if defined(__x86_64__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "vm"(b));
  return sum;
#else
  return simd::fma(a, b, sum);
#endif
}

// The same for one value in every lane. AVX-512 spreads it as part of the instruction, and a core
// that shares its time with another thread is short of instructions before it is short of ports.
OPKILN_ALWAYS_INLINE simd::F32 fma_in_order(simd::F32 a, const float& b, simd::F32 sum) {
#if defined(__AVX512F__)
  asm volatile("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(a), "m"(b));
  return sum;
#else
  return fma_in_order(a, simd::splat(b), sum);
#endif
}

// Prefetches the line at `address` once `value` is known. Left alone, the compiler bunches
// prefetches together, and memory is a tenth slower for bursts than for a steady pace.
template <class Vector>
OPKILN_ALWAYS_INLINE void prefetch_after(Vector& value, uintptr_t address) {
#if defined(__x86_64__) && defined(__clang__)
  // Clang can't print a "p" operand as an address.
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  asm("prefetcht0 %1" : "+v"(value) : "m"(*reinterpret_cast<const char*>(address)));
#elif defined(__x86_64__)
  asm("prefetcht0 %a1" : "+v"(value) : "p"(address));
#else
  asm("prfm pldl1keep, [%1]" : "+w"(value) : "r"(address));
#endif
}

}  // namespace opkiln::cpu::OPKILN_SIMD
