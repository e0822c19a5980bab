#pragma once

#include <cstdint>

#include "opkiln/dtype.h"
#include "opkiln/macros.h"

namespace opkiln {

inline constexpr int kMaxRank = 12;

enum class Device : int32_t { kCpu, kCuda, kMetal };

constexpr const char* name_of(Device device) {
  constexpr const char* kNames[] = {"cpu", "cuda", "mps"};
  return kNames[static_cast<int>(device)];
}

OPKILN_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
OPKILN_HOST_DEVICE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// A tensor that the runtime owns, valid for one call. It is contiguous unless its declaration says
// any_strides(), and aligned only to its element.
struct TensorView {
  void* data = nullptr;  // The first element.
  DType dtype = DType::kFloat32;
  Device device = Device::kCpu;
  int32_t device_index = 0;
  int32_t rank = 0;
  int64_t sizes[kMaxRank];
  int64_t strides[kMaxRank];  // In elements.
  void* handle = nullptr;     // The runtime's own tensor, by which PyTorch binds it to a shader.

  template <class T>
  OPKILN_HOST_DEVICE T* as() const {
    return static_cast<T*>(data);
  }

  // A negative `dim` counts from the end.
  OPKILN_HOST_DEVICE int64_t size(int dim) const { return sizes[dim < 0 ? dim + rank : dim]; }
  OPKILN_HOST_DEVICE int64_t stride(int dim) const { return strides[dim < 0 ? dim + rank : dim]; }

  OPKILN_HOST_DEVICE int64_t numel() const { return rank == 0 ? 1 : rows() * size(-1); }

  // The product of every size but the last.
  OPKILN_HOST_DEVICE int64_t rows() const {
    int64_t count = 1;
    for (int dim = 0; dim + 1 < rank; ++dim) count *= sizes[dim];
    return count;
  }

  OPKILN_HOST_DEVICE bool is_contiguous() const {
    int64_t expected = 1;
    for (int dim = rank - 1; dim >= 0; --dim) {
      if (sizes[dim] != 1 && strides[dim] != expected) return numel() == 0;
      expected *= sizes[dim];
    }
    return true;
  }

  // How many elements past `data` lies the one that is `index`-th in row-major order.
  OPKILN_HOST_DEVICE int64_t offset_of(int64_t index) const {
    int64_t offset = 0;
    for (int dim = rank - 1; dim >= 0; --dim) {
      offset += index % sizes[dim] * strides[dim];
      index /= sizes[dim];
    }
    return offset;
  }
};

// A `Tensor[]` argument. The views lie in the CPU's memory, wherever their data does.
struct TensorList {
  static constexpr int kCapacity = 4096;

  TensorView* tensors = nullptr;
  int32_t size = 0;

  const TensorView& operator[](int index) const { return tensors[index]; }
  const TensorView* begin() const { return tensors; }
  const TensorView* end() const { return tensors + size; }
};

// An `int[]` argument.
struct IntList {
  static constexpr int kCapacity = 32;

  int32_t size = 0;
  int64_t values[kCapacity];

  OPKILN_HOST_DEVICE int64_t operator[](int index) const { return values[index]; }
  const int64_t* begin() const { return values; }
  const int64_t* end() const { return values + size; }
};

}  // namespace opkiln
