#include <algorithm>

#include "kernels/cpu/float_rows.h"
#include "kernels/cpu/fresh_pages.h"
#include "opkiln/simd.h"
#include "ops/erfinv/erfinv.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using cpu::OPKILN_SIMD::prefetch;
using simd::F32;
using simd::kLanes;

// As ScalarFloat.
struct VectorFloat {
  using Float = F32;
  using Int = simd::I32;

  static Float splat(float value) { return simd::splat(value); }
  static Float multiply_add(Float a, Float b, Float c) { return simd::fma(a, b, c); }
  static Float root(Float value) { return simd::sqrt(value); }
  static Float to_float(Int value) { return simd::to_float(value); }
  static bool all(Int condition) { return simd::to_bits(condition) == (1U << kLanes) - 1; }

  template <class To, class From>
  static To reinterpret(From value) {
    return bit_cast<To>(value);
  }
};

constexpr int64_t kPassVectors = 32;

// An element is one long chain of dependent steps. With a pass for each polynomial, the processor
// has enough of those chains in view to keep its multipliers busy.
template <bool Backward, class T>
void map_vectors(const T* x, const T* grad_y, T* result, int64_t vectors) {
  using M = VectorFloat;
  F32 values[kPassVectors];
  for (int64_t i = 0; i < vectors; ++i) {
    values[i] = minus_log2<M>(one_minus_square<M>(simd::load(x + i * kLanes)));
  }
  for (int64_t i = 0; i < vectors; ++i) {
    // Memory would otherwise stand idle through this pass.
    prefetch(x + i * kLanes, 2 * kPassVectors * kLanes * sizeof(T), 1);
    const F32 y = erfinv_from_log<M>(simd::load(x + i * kLanes), values[i]);
    if constexpr (Backward) {
      values[i] = y;
    } else {
      simd::store(result + i * kLanes, y);
    }
  }
  for (int64_t i = 0; Backward && i < vectors; ++i) {
    simd::store(result + i * kLanes,
                slope_from_erfinv<M>(values[i]) * simd::load(grad_y + i * kLanes));
  }
}

template <bool Backward, class T>
void map_range(const ErfinvArgs& args, int64_t begin, int64_t end) {
  const T* x = args.x.as<T>();
  const T* grad_y = Backward ? args.grad_y.as<T>() : x;
  T* result = args.result.as<T>();
  while (end - begin >= kLanes) {
    const int64_t vectors = std::min((end - begin) / kLanes, kPassVectors);
    map_vectors<Backward>(x + begin, grad_y + begin, result + begin, vectors);
    begin += vectors * kLanes;
  }
  for (; begin < end; ++begin) result[begin] = erfinv_element<Backward>(x[begin], grad_y[begin]);
}

template <bool Backward>
Status map_elements(const ErfinvArgs& args, Context& context) {
  constexpr int64_t kFewestElements = 16384;
  constexpr int64_t kMappedAtOnce = 65536;
  const int64_t count = args.x.numel();
  const int64_t grain = round_up(count / (16 * int64_t{context.threads()}) + 1, kFewestElements);
  const cpu::FreshPages pages(args.result);
  visit_float(args.x.dtype, [&](auto zero) {
    context.parallel_ranges(count, grain, [&](int64_t begin, int64_t end) {
      for (int64_t first = begin; first < end; first += kMappedAtOnce) {
        const int64_t last = std::min(first + kMappedAtOnce, end);
        pages.map(first, last - first);
        map_range<Backward, decltype(zero)>(args, first, last);
      }
    });
  });
  return Status::success();
}

}  // namespace

Status erfinv(const ErfinvArgs& args, Context& context) {
  if (args.x.dtype == DType::kFloat64) return erfinv_reference(args, context);
  return map_elements<false>(args, context);
}

Status erfinv_backward(const ErfinvArgs& args, Context& context) {
  if (args.x.dtype == DType::kFloat64) return erfinv_backward_reference(args, context);
  return map_elements<true>(args, context);
}

}  // namespace opkiln::ops::OPKILN_SIMD
