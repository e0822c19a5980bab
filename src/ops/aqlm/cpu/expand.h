#pragma once

#include <cstdint>

#include "ops/aqlm/aqlm.h"

namespace opkiln::ops::OPKILN_SIMD {

// Writes pieces of a weight's rows as floats, with loops chosen once for the scheme.
class Expander {
 public:
  explicit Expander(const AqlmWeight& weight);

  // `first` is a multiple of 8. Whatever lies outside the weight is zero.
  void expand(int64_t row, int64_t first, int64_t count, float* values) const;

  // A whole row times `x`, with nothing written in between.
  float dot(int row, const float* x) const { return loops_.dot(weight_, row, x); }

  // Prefetches the codes that expand() would read.
  void prefetch(int64_t row, int64_t first, int64_t count) const;

  struct Loops {
    void (*expand)(const AqlmWeight& weight, int row, int first, int count, float* values);
    float (*dot)(const AqlmWeight& weight, int row, const float* x);
  };

 private:
  const AqlmWeight& weight_;
  Loops loops_;
};

}  // namespace opkiln::ops::OPKILN_SIMD
