#include "kernels/cpu/float_rows.h"

#include <algorithm>

namespace opkiln::cpu::OPKILN_SIMD {
namespace {

template <class From, class To>
void convert(const From* source, int64_t count, To* target) {
  int64_t index = 0;
  for (; index + simd::kLanes <= count; index += simd::kLanes) {
    simd::store(target + index, simd::load(source + index));
  }
  for (; index < count; ++index) target[index] = To(static_cast<float>(source[index]));
}

}  // namespace

void FloatRows::load(int64_t row, int64_t column, int64_t count, float* values) const {
  const int64_t present = std::clamp<int64_t>(columns - column, 0, count);
  std::fill(values + present, values + count, 0.0F);
  if (present == 0) return;
  visit_float(dtype, [&](auto zero) {
    const auto* source = static_cast<const decltype(zero)*>(data) + row * columns;
    if (order == nullptr) return convert(source + column, present, values);
    for (int64_t index = 0; index < present; ++index) values[index] = source[order[column + index]];
  });
}

void FloatRows::store(int64_t row, int64_t column, int64_t count, const float* values) const {
  const int64_t present = std::min(columns - column, count);
  if (present <= 0) return;
  visit_float(dtype, [&](auto zero) {
    using T = decltype(zero);
    T* target = static_cast<T*>(data) + row * columns;
    if (order == nullptr) return convert(values, present, target + column);
    for (int64_t index = 0; index < present; ++index)
      target[order[column + index]] = T(values[index]);
  });
}

}  // namespace opkiln::cpu::OPKILN_SIMD
