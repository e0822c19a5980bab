// Moves pieces of a matrix's rows between its own dtype and float.
#pragma once

#include <cstdint>
#include <optional>

#include "opkiln/simd.h"
#include "opkiln/tensor_view.h"

namespace opkiln::cpu::OPKILN_SIMD {

// A store that has to wait for its line holds up all later stores.
OPKILN_ALWAYS_INLINE void prefetch_for_write(const void* address) {
#if defined(__x86_64__) && defined(__clang__)
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(address)));
#elif defined(__x86_64__)
  asm volatile("prefetchw %a0" : : "p"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

// A contiguous matrix of one of kFloats. With `order`, column i is kept at order[i].
struct FloatRows {
  void* data;
  DType dtype;
  int64_t rows;
  int64_t columns;
  const int32_t* order;

  explicit FloatRows(const TensorView& view, const int32_t* order = nullptr)
      : data(view.data),
        dtype(view.dtype),
        rows(view.rows()),
        columns(view.size(-1)),
        order(order) {}

  // Columns past the end of the row read as zero.
  void load(int64_t row, int64_t column, int64_t count, float* values) const;

  // Columns past the end of the row are dropped.
  void store(int64_t row, int64_t column, int64_t count, const float* values) const;

  void prefetch_for_store(int64_t row, int64_t column) const {
    prefetch_for_write(static_cast<char*>(data) + (row * columns + column) * size_of(dtype));
  }
};

// Prefetches the `bytes` at an address. They need not exist, so it is not a pointer.
template <int Locality = 3>
OPKILN_ALWAYS_INLINE void prefetch_address(uintptr_t address, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += 64) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(address + offset), 0, Locality);
  }
}

// Prefetches the `bytes` that lie `distance` past `start`.
template <int Locality = 3>
OPKILN_ALWAYS_INLINE void prefetch(const void* start, int64_t distance, int64_t bytes) {
  prefetch_address<Locality>(reinterpret_cast<uintptr_t>(start) + distance, bytes);
}

// Stores `rows` rows of Width sums, the first at (row, column) of `y`, with any bias added.
template <int Width>
void store_sums(float* sums, int64_t rows, const std::optional<TensorView>& bias,
                const FloatRows& y, int64_t row, int64_t column) {
  float biases[Width];
  if (bias) FloatRows(*bias).load(0, column, Width, biases);
  for (int64_t index = 0; index < rows; ++index, sums += Width) {
    // A strip has a line in each of many pages, which no hardware prefetcher foresees.
    constexpr int kRowsAhead = 8;
    if (index + kRowsAhead < rows) {
      const int64_t element = size_of(y.dtype);
      prefetch(y.data, ((row + index + kRowsAhead) * y.columns + column) * element,
               Width * element);
    }
    if (bias) {
      for (int lane = 0; lane < Width; lane += simd::kLanes) {
        simd::store(sums + lane, simd::load(sums + lane) + simd::load(biases + lane));
      }
    }
    y.store(row + index, column, Width, sums);
  }
}

}  // namespace opkiln::cpu::OPKILN_SIMD
