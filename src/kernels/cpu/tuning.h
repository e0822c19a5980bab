// What suits each kind of processor: how it likes to read memory, in which they differ by up to a
// third, and at how many tokens its products change their method.
//
// A core keeps only so many reads in flight for one run of addresses, so a thread reads several
// streams at once, which lie far apart.
#pragma once

#include <cstdint>

#include "opkiln/isa.h"
#include "opkiln/simd.h"

namespace opkiln::cpu::OPKILN_SIMD {

struct Tuning {
  int most_streams;
  int fewest_streams;
  int shortest_stream_bytes;  // The hardware prefetcher takes a while to notice each stream.
  bool interleaves_pages;     // See page_interleave.h.
  int prefetch_bytes[8];      // How far ahead each stream prefetches, with 1 to 8 of them.

  int streams_for(int64_t task_bytes) const {
    int streams = most_streams;
    while (streams > fewest_streams && task_bytes < int64_t{streams} * shortest_stream_bytes) {
      streams /= 2;
    }
    return streams;
  }
  int64_t prefetch_distance(int streams) const { return prefetch_bytes[streams - 1]; }
};

// From Zen 4 on, the hardware runs far ahead by itself, and a distant prefetch only holds it up.
// Arm has not been measured, and takes the row of AVX2.
// clang-format off
//                                    streams  shortest  pages  prefetch_bytes
inline constexpr Tuning kAvx2      = {4, 2,    65536,    false, {1536, 1536, 1024, 1024}};
inline constexpr Tuning kArm       = {4, 2,    65536,    false, {1536, 1536, 1024, 1024}};
inline constexpr Tuning kZen4      = {4, 1,    65536,    false, {1536,  768,  512,  384}};
inline constexpr Tuning kIntel512  = {8, 2,     8192,    true,  {2048, 2048, 2048, 2048,
                                                                 1024, 1024, 1024, 1024}};
// clang-format on

// The row that kernels of this instruction set are unrolled for. No other that runs them has more
// streams, or interleaves pages unless this one does.
#if defined(__AVX512F__)
inline constexpr const Tuning& kCompiledTuning = kIntel512;
#elif defined(__AVX2__)
inline constexpr const Tuning& kCompiledTuning = kAvx2;
#else
inline constexpr const Tuning& kCompiledTuning = kArm;
#endif

// This processor's row.
inline const Tuning& tuning() {
#if defined(__x86_64__)
  if (__builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f")) return kZen4;
#endif
  return kCompiledTuning;
}

// The most tokens that multiply the packed weights as they stream in. Past that, unpacking once
// into a panel is cheaper.
struct Crossovers {
  int quick_int8;  // Widths of 1, 2, 4 and 8 bits, in groups of 32 or more.
  int other_int8;
  int four_bit_float;
  int other_float;
  // Past these, AMX is faster than either.
  int64_t int8_before_amx = INT64_MAX;
  int64_t bfloat16_before_amx = INT64_MAX;
};

// Nothing was timed on Arm.
// clang-format off
inline constexpr Crossovers kCrossovers[kIsaCount] = {
    //                int8    float   before AMX
    /* reference  */ { 0, 0,   0,  0},
    /* avx2       */ {32, 4,  24,  8},
    /* avx512     */ {16, 8,  16, 16},
    /* neon       */ { 4, 4,   8,  8},
    /* i8mm       */ { 4, 4,   8,  8},
    /* avxvnni    */ {16, 4,  24,  8},
    /* avx512vnni */ { 8, 8,  16, 16},
    /* amx        */ { 8, 8,  16, 16,  16, 4},
};
// clang-format on

inline const Crossovers& crossovers(Isa isa) { return kCrossovers[static_cast<int>(isa)]; }

}  // namespace opkiln::cpu::OPKILN_SIMD
