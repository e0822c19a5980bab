// This folder has the ops of ATen's that ExecuTorch lacks, for exported programs. They have plain
// CPU kernels and no gradients.
#pragma once

#include <algorithm>
#include <cinttypes>
#include <cstdint>
#include <type_traits>

#include "opkiln/op.h"
#include "ops/real.h"

namespace opkiln::ops {

// Elements that are worth a task of their own.
inline constexpr int64_t kAtenGrain = 16384;

// The type in which values stored as T are compared.
template <class T>
using Widened = std::conditional_t<std::is_arithmetic_v<T>, T, float>;

// As visit_float, for one of kNumbers. A bool is its byte.
template <class Body>
decltype(auto) visit_number(DType dtype, Body&& body) {
  if (dtype == DType::kInt64) return body(int64_t{});
  if (dtype == DType::kInt32) return body(int32_t{});
  if (dtype == DType::kInt16) return body(int16_t{});
  if (dtype == DType::kInt8) return body(int8_t{});
  if (dtype == DType::kUInt8 || dtype == DType::kBool) return body(uint8_t{});
  return visit_real(dtype, body);
}

// For an op.check, of arguments `x` and `dim`. A tensor of no dimensions counts as having one.
template <class Args>
Status check_dim(const Args& args, Context& /*context*/) {
  const int rank = std::max(args.x.rank, 1);
  OPKILN_REQUIRE(args.dim >= -rank && args.dim < rank, "dim must be from %d to %d, got %" PRId64,
                 -rank, rank - 1, args.dim);
  return Status::success();
}

// The lines of a contiguous tensor along one dimension.
struct Lines {
  Lines(const TensorView& x, int64_t dim)
      : length(x.rank == 0 ? 1 : x.size(static_cast<int>(dim))),
        count(length == 0 ? 0 : x.numel() / length) {
    for (int64_t later = (dim < 0 ? dim + x.rank : dim) + 1; x.rank > 0 && later < x.rank;
         ++later) {
      step *= x.sizes[later];
    }
  }

  int64_t start(int64_t line) const { return line / step * step * length + line % step; }

  int64_t length;
  int64_t count;
  int64_t step = 1;  // From one element of a line to the next.
};

}  // namespace opkiln::ops
