// An argument holds at most 8 bytes, and each costs a call of the encoder, so small ones share.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/metal/tiles.h"
#include "opkiln/metal.h"

namespace opkiln::metal {

// A shader's `constant int2&`.
struct Int2 {
  Int2(int64_t x, int64_t y) : x(static_cast<int32_t>(x)), y(static_cast<int32_t>(y)) {}

  int32_t x;
  int32_t y;
};

// For a shader's run_of().
inline int64_t listed_runs(const TensorView& position) {
  return position.rank == 2 ? position.size(0) : 0;
}

inline DType dtype_or_other(const TensorView& view) { return view.dtype; }
inline DType dtype_or_other(const std::optional<TensorView>& view) {
  return view ? view->dtype : DType::kOther;
}

// For a shader's dtype_at(). A tensor that is None has DType::kOther.
template <class... Tensors>
uint64_t dtypes_of(const Tensors&... tensors) {
  static_assert(sizeof...(Tensors) <= 8);
  uint64_t bytes = 0;
  int position = 0;
  ((bytes |= static_cast<uint64_t>(dtype_or_other(tensors)) << (8 * position++)), ...);
  return bytes;
}

}  // namespace opkiln::metal
