#pragma once

#include <optional>

#include "opkiln/op.h"

namespace opkiln::ops {

inline constexpr int kMaxTaps = 8;

enum class ConvForm : int32_t { kSilu, kGated };

struct CausalConvArgs {
  TensorView x;
  TensorView position;
  TensorView history;
  TensorView weight;
  std::optional<TensorView> bias;
  ConvForm form = ConvForm::kSilu;
  TensorView y;
};

OPKILN_DECLARE_SIMD(Status causal_conv(const CausalConvArgs& args, Context& context))

}  // namespace opkiln::ops
