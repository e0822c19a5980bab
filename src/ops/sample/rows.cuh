// A call of _sample_rows, as its CUDA kernels see it.
#pragma once

#include <cmath>

#include "kernels/cuda/features.cuh"
#include "ops/sample/draw.h"
#include "ops/sample/sample.h"
#include "ops/sample/sample_rows.h"

namespace opkiln::ops::draw {

using namespace opkiln::cuda;

inline constexpr int kRowThreads = 1024;  // Of the block that works on one row.

class Settings {
 public:
  __device__ Settings(const double* all, int64_t row) : own_(all + row * kColumns) {}

  __device__ double operator[](Column column) const { return own_[column]; }
  __device__ int64_t whole(Column column) const { return static_cast<int64_t>(own_[column]); }
  __device__ double tokens() const { return own_[kHistoryCount] + own_[kSuppressedCount]; }

  // What check_settings and read_row ask on a CPU.
  __device__ bool are_valid() const {
    bool valid = own_[kTemperature] >= 0 && own_[kTopP] > 0 && own_[kTopP] <= 1 &&
                 own_[kMinP] >= 0 && own_[kMinP] <= 1 && own_[kRepetitionPenalty] > 0 &&
                 own_[kDraws] <= kMaxDraws;
    for (int column = 0; column < kColumns; ++column) {
      const double value = own_[column];
      valid &= column < kTopK ? isfinite(value)
                              : value >= 0 && value <= UINT32_MAX && value == floor(value);
    }
    return valid;
  }

 private:
  const double* own_;
};

struct Rows {
  const float* logits;
  const double* settings;
  int64_t count;  // Of rows.
  int64_t vocabulary;
  float* penalized = nullptr;  // Null if the call has no tokens.

  __device__ const float* scores(int64_t row) const {
    const bool is_penalized = penalized != nullptr && Settings(settings, row).tokens() != 0;
    return (is_penalized ? penalized : logits) + row * vocabulary;
  }
};

// Sets rows.penalized. A row whose tokens are out of range gets a score that is NaN.
Status penalize_rows(const Queue& queue, const TensorView& tokens, Rows& rows);

}  // namespace opkiln::ops::draw
