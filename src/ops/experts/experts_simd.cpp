#include "ops/experts/experts.h"

#include <algorithm>

#include "kernels/cpu/float_rows.h"
#include "opkiln/simd/exp.h"
#include "ops/experts/separate.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using cpu::OPKILN_SIMD::FloatRows;
using simd::F32;
using simd::kLanes;

constexpr int64_t kTaskValues = 32768;
constexpr int64_t kSpan = 256;
constexpr SeparateExpertKernels kSeparate{expert_linear, swiglu, clamped_swiglu, mix_experts};

// Calls body(row, column, count) for spans of at most kSpan columns of `y`.
template <class Body>
void for_each_span(const TensorView& y, int64_t reads, Context& context, const Body& body) {
  const int64_t width = y.size(-1);
  const int64_t grain = kTaskValues / (width * reads + 1);
  context.parallel_ranges(y.rows(), grain, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t column = 0; column < width; column += kSpan) {
        body(row, column, round_up(std::min(kSpan, width - column), kLanes));
      }
    }
  });
}

}  // namespace

Status expert_linear(const ExpertLinearArgs& args, Context& context) {
  return multiply_by_expert(args, quant::OPKILN_SIMD::matmul, context);
}

Status clamped_swiglu(const ClampedSwigluArgs& args, Context& context) {
  const FloatRows pairs(args.pairs);
  const FloatRows y(args.y);
  const auto slope = static_cast<float>(args.slope);
  const F32 limit = simd::splat(static_cast<float>(args.limit));
  for_each_span(args.y, 2, context, [&](int64_t row, int64_t column, int64_t count) {
    alignas(64) float values[2 * kSpan];
    alignas(64) float gates[kSpan];
    alignas(64) float ups[kSpan];
    pairs.load(row, 2 * column, 2 * count, values);
    for (int64_t k = 0; k < count; ++k) {
      gates[k] = values[2 * k];
      ups[k] = values[2 * k + 1];
    }
    for (int64_t k = 0; k < count; k += kLanes) {
      const F32 gate = simd::min(limit, simd::load(gates + k));
      const F32 up = simd::max(-limit, simd::min(limit, simd::load(ups + k)));
      simd::store(values + k, gate / (1.0F + simd::exp(gate * -slope)) * (up + 1.0F));
    }
    y.store(row, column, count, values);
  });
  return Status::success();
}

Status mix_experts(const MixExpertsArgs& args, Context& context) {
  const int64_t top_k = args.outputs.size(1);
  const int64_t width = args.outputs.size(2);
  const FloatRows y(args.y);
  visit_float(args.y.dtype, [&](auto zero) {
    using T = decltype(zero);
    for_each_span(args.y, top_k, context, [&](int64_t token, int64_t column, int64_t count) {
      alignas(64) float sums[kSpan];
      for (int64_t k = column; k < column + count; k += kLanes) {
        const auto load = [&](const TensorView& rows, int64_t row) {
          const T* values = rows.as<T>() + row * width + k;
          return k + kLanes <= width ? simd::load(values) : simd::load_first(values, width - k);
        };
        F32 sum = args.shared ? load(*args.shared, token) : F32{};
        if (args.shared_share) sum *= args.shared_share->as<float>()[token];
        for (int64_t pair = token * top_k; pair < (token + 1) * top_k; ++pair) {
          sum =
              simd::fma(load(args.outputs, pair), simd::splat(args.shares.as<float>()[pair]), sum);
        }
        simd::store(sums + k - column, sum);
      }
      y.store(token, column, count, sums);
    });
  });
  return Status::success();
}

Status expert_linear_gate(const ExpertLinearGateArgs& args, Context& context) {
  return kSeparate.run(args, context);
}

Status expert_linear_mix(const ExpertLinearMixArgs& args, Context& context) {
  return kSeparate.run(args, context);
}

}  // namespace opkiln::ops::OPKILN_SIMD
