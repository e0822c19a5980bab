// How a thread reads weights where memory is the limit. A core keeps only so many reads in flight
// for one run of addresses, so it reads several rows of tiles at once, which lie far apart.
// Processors differ by up to a third in what they like. No choice here changes a result.
#pragma once

#include <cstdint>

#include "kernels/cpu/prefetcher.h"
#include "opkiln/simd.h"

namespace opkiln::quant::OPKILN_SIMD {

using cpu::OPKILN_SIMD::prefetches_eagerly;

inline constexpr int kMostStreams = simd::kLanes == 16 ? 8 : 4;

// The streams for a task of `bytes`.
inline int fitting_streams(int64_t bytes) {
  // The hardware takes a while to notice each stream. A Xeon gains even from short ones.
  const int64_t shortest = simd::kLanes == 16 && !prefetches_eagerly() ? 8192 : 65536;
  const int fewest = prefetches_eagerly() ? 1 : 2;
  int streams = prefetches_eagerly() ? 4 : kMostStreams;
  while (streams > fewest && bytes < streams * shortest) streams /= 2;
  return streams;
}

// How many bytes ahead each of them asks for its codes.
inline int64_t codes_ahead(int streams) {
  if (prefetches_eagerly()) return 1536 / streams;
  if (streams > 4) return 1024;
  if (simd::kLanes == 16) return 2048;
  return streams > 2 ? 1024 : 1536;
}

}  // namespace opkiln::quant::OPKILN_SIMD
