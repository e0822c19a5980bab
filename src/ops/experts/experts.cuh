// What the CUDA kernels of a mixture share. A pair is a token with one of its experts: an element
// of `experts`. No grid depends on the routing, so the host never waits for it.
#pragma once

#include <cstdint>
#include <optional>

#include "ops/experts/experts.h"
#include "ops/swiglu/swiglu.h"
#include "quant/cuda/operands.cuh"

namespace opkiln::ops::gpu {

using namespace opkiln::cuda;
using quant::gpu::Input;

// An optional tensor of any of kFloats. Without it, all is zero.
struct Addend {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;

  Addend() = default;
  explicit Addend(const std::optional<TensorView>& view)
      : data(view ? view->data : nullptr), dtype(view ? view->dtype : DType::kFloat32) {}

  __device__ float operator[](int64_t at) const {
    return data != nullptr ? load_float(data, dtype, at) : 0;
  }
};

struct Pairs {
  const int64_t* experts = nullptr;
  int count = 0;
  int top_k = 0;
  int expert_count = 0;
  int rows = 0;  // Of each expert's weight.
  Addend bias;

  // Nothing has checked the index. A bad one is -1, and its products are zeros.
  __device__ int checked(int64_t expert) const {
    return expert >= 0 && expert < expert_count ? static_cast<int>(expert) : -1;
  }
  __device__ int expert_of(int64_t pair) const { return checked(experts[pair]); }
};

// Each `pairs_per_row` pairs have one row.
struct PairInputs {
  Input x;
  const float* scales;  // Of each row, if they were rounded to whole numbers.
  int pairs_per_row;
};

// What is done to the pairs' products on their way to `y`.
struct Epilogue {
  enum Kind { kStore, kGate, kClampedGate, kMix };

  Kind kind;
  void* y;
  DType dtype;
  int64_t rows;
  int64_t columns;
  SigmoidSlope slope{GateActivation::kSilu};
  float limit = 0;
  int64_t top_k = 0;
  const float* shares = nullptr;
  const void* shared = nullptr;
  const float* shared_share = nullptr;

  explicit Epilogue(const TensorView& y, Kind kind = kStore)
      : kind(kind), y(y.data), dtype(y.dtype), rows(y.rows()), columns(y.size(-1)) {}

  Epilogue(const TensorView& y, GateActivation activation) : Epilogue(y, kGate) {
    slope = SigmoidSlope(activation);
  }

  explicit Epilogue(const ClampedSwigluArgs& args) : Epilogue(args.y, kClampedGate) {
    slope.linear = static_cast<float>(args.slope);
    limit = static_cast<float>(args.limit);
  }

  explicit Epilogue(const MixExpertsArgs& args) : Epilogue(args.y, kMix) {
    top_k = args.shares.size(1);
    shares = args.shares.as<float>();
    if (args.shared) shared = args.shared->data;
    if (args.shared_share) shared_share = args.shared_share->as<float>();
  }

  __device__ float gated(float gate, float up) const {
    if (kind == kClampedGate) {
      // Unlike fminf, these keep a NaN.
      gate = gate > limit ? limit : gate;
      up = (fabsf(up) > limit ? copysignf(limit, up) : up) + 1;
    }
    return slope.activate(gate) * up;
  }

  __device__ float share_of_shared(int64_t token) const {
    return shared_share != nullptr ? shared_share[token] : 1;
  }
};

// The whole op for a few pairs, each of which reads its expert's weight for itself.
bool can_stream(const Pairs& pairs, const Epilogue& epilogue);
Status stream_pairs(const Queue& queue, const quant::PackedWeight& weight, const Pairs& pairs,
                    const PairInputs& inputs, const Epilogue& epilogue);

// Adds the bias and applies the epilogue. A pair's products are row places[pair], or zeros if that
// is negative. Without `places`, they are in the pairs' order.
Status finish_products(const Queue& queue, const void* products, const int* places,
                       const Pairs& pairs, const Epilogue& epilogue);

}  // namespace opkiln::ops::gpu
