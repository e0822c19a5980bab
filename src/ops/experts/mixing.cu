// Gates or mixes products that lie in memory.
#include "kernels/cuda/vectors.cuh"
#include "ops/experts/experts.cuh"

namespace opkiln::ops::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kWide = 8;
constexpr int64_t kMostGridRows = 65535;

// A thread writes `Count` neighbours.
template <class T, int Count, bool HasBias>
__global__ void __launch_bounds__(kThreads)
    finish_kernel(const void* products, const int* places, const Pairs pairs, const Epilogue end) {
  using Values = Vector<T, Count>;
  using Floats = Vector<float, Count>;
  const int64_t vectors = end.columns / Count;
  const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const bool gates = end.kind == Epilogue::kGate || end.kind == Epilogue::kClampedGate;
  const auto read = [&](int64_t pair, int64_t vector) {
    const int64_t place = places != nullptr ? places[pair] : pair;
    const int64_t first_vector = max(place, int64_t{0}) * (gates ? 2 : 1) * vectors;
    const Values values = static_cast<const Values*>(products)[first_vector + vector];
    Floats sums;
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] = place >= 0 ? static_cast<float>(values[i]) : 0;
    if (HasBias && place >= 0) {
      const int64_t first = pairs.experts[pair] * pairs.rows + vector * Count;
#pragma unroll
      for (int i = 0; i < Count; ++i) sums[i] += pairs.bias[first + i];
    }
    return sums;
  };
  await_earlier_kernels();

  for (int64_t row = blockIdx.y; row < end.rows && at < vectors; row += gridDim.y) {
    Floats results = {};
    if (gates) {
      const bool alternates = end.kind == Epilogue::kClampedGate;
      const Floats halves[2] = {read(row, alternates ? 2 * at : at),
                                read(row, alternates ? 2 * at + 1 : vectors + at)};
      const auto value = [&](int i) { return halves[i / Count][i % Count]; };
#pragma unroll
      for (int i = 0; i < Count; ++i) {
        results[i] = end.gated(alternates ? value(2 * i) : value(i),
                               alternates ? value(2 * i + 1) : value(Count + i));
      }
    } else if (end.kind == Epilogue::kMix) {
      if (end.shared != nullptr) {
        const Values shared = static_cast<const Values*>(end.shared)[row * vectors + at];
#pragma unroll
        for (int i = 0; i < Count; ++i) results[i] = shared[i] * end.share_of_shared(row);
      }
#pragma unroll HasBias ? 1 : 4
      for (int64_t pair = row * end.top_k; pair < (row + 1) * end.top_k; ++pair) {
        const float share = end.shares[pair];
        const Floats values = read(pair, at);
#pragma unroll
        for (int i = 0; i < Count; ++i) results[i] = fmaf(share, values[i], results[i]);
      }
    } else {
      results = read(row, at);
    }
    Values rounded;
#pragma unroll
    for (int i = 0; i < Count; ++i) rounded[i] = T(results[i]);
    static_cast<Values*>(end.y)[row * vectors + at] = rounded;
  }
}

Status finish(const TensorView& products, const Epilogue& epilogue, Context& context) {
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  return finish_products(queue, products.data, nullptr, {}, epilogue);
}

Status clamped_swiglu_cuda(const ClampedSwigluArgs& args, Context& context) {
  return finish(args.pairs, Epilogue(args), context);
}

Status mix_experts_cuda(const MixExpertsArgs& args, Context& context) {
  return finish(args.outputs, Epilogue(args), context);
}

}  // namespace

Status finish_products(const Queue& queue, const void* products, const int* places,
                       const Pairs& pairs, const Epilogue& epilogue) {
  const bool is_wide =
      epilogue.columns % kWide == 0 && are_aligned(products, epilogue.shared, epilogue.y);
  auto* kernel = visit_float(epilogue.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (pairs.bias.data != nullptr)
      return is_wide ? finish_kernel<T, kWide, true> : finish_kernel<T, 1, true>;
    return is_wide ? finish_kernel<T, kWide, false> : finish_kernel<T, 1, false>;
  });
  const dim3 blocks(ceil_div(epilogue.columns, kThreads * (is_wide ? kWide : 1)),
                    std::min(epilogue.rows, kMostGridRows));
  return queue.launch({blocks, kThreads}, kernel, products, places, pairs, epilogue);
}

OPKILN_KERNELS(_clamped_swiglu, ClampedSwigluArgs) {
  op.kernel(Device::kCuda, clamped_swiglu_cuda);
}

OPKILN_KERNELS(_mix_experts, MixExpertsArgs) { op.kernel(Device::kCuda, mix_experts_cuda); }

}  // namespace opkiln::ops::gpu
