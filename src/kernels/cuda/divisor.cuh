#pragma once

#include <algorithm>
#include <cstdint>

namespace opkiln::cuda {

// Divides numbers below 2^31 with a multiplication and a shift, where `/` takes twenty
// instructions (Granlund and Montgomery, 1994). Zero stands for one.
class Divisor {
 public:
  Divisor() = default;

  explicit Divisor(int64_t value) : value_(std::clamp<int64_t>(value, 1, INT32_MAX)) {
    while (uint64_t{1} << shift_ < value_) ++shift_;
    factor_ = (uint64_t{1} << 32) * ((uint64_t{1} << shift_) - value_) / value_ + 1;
  }

  __host__ __device__ int value() const { return value_; }

  __device__ int quotient(int number) const {
    return (__umulhi(number, factor_) + number) >> shift_;
  }

  // Returns the remainder, and leaves the quotient.
  __device__ int take(int& number) const {
    const int whole = number;
    number = quotient(whole);
    return whole - number * value();
  }

 private:
  uint32_t value_ = 1;
  uint32_t factor_ = 1;
  int shift_ = 0;
};

}  // namespace opkiln::cuda
