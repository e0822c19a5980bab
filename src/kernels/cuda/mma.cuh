// The instructions that every GPU from sm_80 has. T is __half or __nv_bfloat16.
//
// Lane 4g + t of a warp holds rows g and g + 8 of a fragment, at columns 2t and 2t + 1 of each 8.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "opkiln/dtype.h"

namespace opkiln::cuda {

template <class T>
inline constexpr bool kIsHalf = std::is_same_v<T, __half>;

template <class T>
using Pair = std::conditional_t<kIsHalf<T>, __half2, __nv_bfloat162>;

// Calls `body` with a value of the type of `dtype`, which is float16 or bfloat16.
template <class Body>
decltype(auto) visit_half(DType dtype, const Body& body) {
  return dtype == DType::kFloat16 ? body(__half{}) : body(__nv_bfloat16{});
}

template <class T>
__device__ Pair<T> as_pair(uint32_t word) {
  return reinterpret_cast<const Pair<T>&>(word);
}

template <class Halves>
__device__ uint32_t as_word(Halves pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}

template <class T>
__device__ uint32_t round_pair(float2 values) {
  if constexpr (kIsHalf<T>) {
    return as_word(__float22half2_rn(values));
  } else {
    return as_word(__float22bfloat162_rn(values));
  }
}

template <class T>
__device__ float2 widen_pair(uint32_t word) {
  if constexpr (kIsHalf<T>) {
    return __half22float2(as_pair<T>(word));
  } else {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000U)};
  }
}

template <class T>
__device__ uint32_t multiply(uint32_t a, uint32_t b) {
  return as_word(__hmul2(as_pair<T>(a), as_pair<T>(b)));
}

template <class T>
__device__ uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
  return as_word(__hfma2(as_pair<T>(a), as_pair<T>(b), as_pair<T>(c)));
}

// One half of `word` in both places. The assembler folds this into the instruction that uses it.
template <class T>
__device__ uint32_t repeat_half(uint32_t word, int half) {
  const Pair<T> pair = as_pair<T>(word);
  if constexpr (kIsHalf<T>) {
    return as_word(half == 0 ? __low2half2(pair) : __high2half2(pair));
  } else {
    return as_word(half == 0 ? __low2bfloat162(pair) : __high2bfloat162(pair));
  }
}

// (word & mask) | rest in one instruction; given two constants, the compiler would use two.
__device__ inline uint32_t mask_or(uint32_t word, uint32_t mask, uint32_t rest) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(rest));
  return result;
}

// The bits of `set` where `mask` has ones, and those of `clear` elsewhere.
__device__ inline uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xe2;" : "=r"(result) : "r"(set), "r"(mask), "r"(clear));
  return result;
}

// Operand A, 16 by 16. Word e + 2h is row g + 8e, columns 8h + 2t and the next.
struct Fragment {
  uint32_t words[4];
};

// sums (16 by 8; value 2e + c is row g + 8e, column 2t + c) += a b.
template <class T>
__device__ void mma(float* sums, const Fragment& a, uint32_t b0, uint32_t b1) {
#define OPKILN_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b0), "r"(b1))
  if constexpr (kIsHalf<T>) {
    OPKILN_MMA("f16");
  } else {
    OPKILN_MMA("bf16");
  }
#undef OPKILN_MMA
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Four 8 by 8 matrices. Lane 8i + r names row r of matrix i.
__device__ inline uint4 load_matrices(const void* row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(row))
               : "memory");
  return words;
}

// Starts copying 16 bytes to shared memory, or zeros unless `inside`.
__device__ inline void copy_async(void* shared, const void* global, bool inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(inside ? 16 : 0)
               : "memory");
}

__device__ inline void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// These read what is used once, past L1. Being volatile, they are issued where they are written.
__device__ inline uint2 load_once(const uint2* data) {
  uint2 words;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v2.b32 {%0, %1}, [%2];"
               : "=r"(words.x), "=r"(words.y)
               : "l"(data));
  return words;
}

__device__ inline uint4 load_once(const uint4* data) {
  uint4 words;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(data));
  return words;
}

__device__ inline uint32_t word_of(const uint4& words, int index) {
  return index == 0 ? words.x : (index == 1 ? words.y : (index == 2 ? words.z : words.w));
}

}  // namespace opkiln::cuda
