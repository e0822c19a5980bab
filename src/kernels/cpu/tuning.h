// How each kind of processor likes to read memory. They differ by up to a third, and no choice here
// changes a result.
//
// A core keeps only so many reads in flight for one run of addresses, so a thread reads several
// streams at once, which lie far apart.
#pragma once

#include <cstdint>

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

}  // namespace opkiln::cpu::OPKILN_SIMD
