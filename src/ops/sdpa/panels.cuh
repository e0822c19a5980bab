// How a head's queries, keys and values reach shared memory.
#pragma once

#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/vectors.cuh"

namespace opkiln::ops::flash {

using namespace opkiln::cuda;

inline constexpr int kThreads = 128;
inline constexpr int kWarps = kThreads / kWarpSize;
inline constexpr int kWarpRows = 16;
inline constexpr int kBlockRows = kWarps * kWarpRows;

// Sixteen more bytes keep its rows in different banks.
template <class T, int Rows, int Size>
struct PaddedPanel {
  static constexpr int kRows = Rows;
  static constexpr int kPitch = Size + 16 / sizeof(T);

  T rows[Rows][kPitch];

  __device__ T* at(int row, int column) { return &rows[row][column]; }
};

// As swizzled_rows() describes it, 64 features at a time.
template <class T, int Rows, int Size>
struct SwizzledPanel {
  static constexpr int kRows = Rows;
  static constexpr int kPitch = 64;

  T halves[Size / kPitch][Rows][kPitch];

  __device__ T* at(int row, int column) {
    return &halves[column / kPitch][row][column % kPitch ^ row % 8 * 8];
  }
};

// A thread's share of a panel is 16 bytes of each few rows. This copies it from any address.
template <class T, int Count>
__device__ __noinline__ void copy_unaligned(T* target, int target_step, const T* source,
                                            int64_t source_step, int steps, int steps_inside,
                                            int columns_inside) {
#pragma unroll 1
  for (int step = 0; step < steps; ++step, target += target_step, source += source_step) {
    Vector<T, Count> values = {};
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (step < steps_inside && i < columns_inside) values[i] = source[i];
    }
    *reinterpret_cast<Vector<T, Count>*>(target) = values;
  }
}

// One thread's view of a head's matrix.
template <class T, int Size>
class PanelSource {
 public:
  // `is_aligned` says that each row starts and ends at a multiple of 16 bytes.
  __device__ PanelSource(const T* data, int64_t pitch, int rows, int columns, bool is_aligned)
      : data_(data + own_row() * pitch + own_column()),
        pitch_(pitch),
        rows_(rows - own_row()),
        columns_(columns - own_column()),
        is_aligned_(is_aligned) {}

  // Starts filling a panel, with zeros where the matrix has ended.
  template <class Panel>
  __device__ void start_loading(Panel& panel, int first_row, int first_column = 0) const {
    constexpr int kTargetStep = kRowsAtOnce * Panel::kPitch;
    T* target = panel.at(own_row(), own_column());
    const T* source = data_ + first_row * pitch_ + first_column;
    const int rows = columns_ > first_column ? rows_ - first_row : 0;
    if (!is_aligned_) {
      return copy_unaligned<T, kCount>(
          target, kTargetStep, source, kRowsAtOnce * pitch_, Panel::kRows / kRowsAtOnce,
          (rows + kRowsAtOnce - 1) / kRowsAtOnce, columns_ - first_column);
    }
#pragma unroll
    for (int row = 0; row < Panel::kRows; row += kRowsAtOnce) {
      if (row < rows) {
        copy_async(target, source, true);
      } else {
        *reinterpret_cast<uint4*>(target) = {};
      }
      target += kTargetStep;
      source += kRowsAtOnce * pitch_;
    }
  }

 private:
  static constexpr int kCount = 16 / sizeof(T);
  static constexpr int kRowsAtOnce = kThreads * kCount / Size;

  __device__ static int own_row() { return threadIdx.x / (Size / kCount); }
  __device__ static int own_column() { return threadIdx.x % (Size / kCount) * kCount; }

  const T* data_;
  int64_t pitch_;
  int rows_;
  int columns_;
  bool is_aligned_;
};

}  // namespace opkiln::ops::flash
