#pragma once

#include "kernels/metal/arguments.h"
#include "opkiln/packed_weight.h"

namespace opkiln::quant {

// Calls launch(arguments...) with what a shader takes as OPKILN_PACKED_WEIGHT_PARAMETERS.
template <class Launch>
Status with_metal_arguments(const PackedWeightArgs& w, const Launch& launch) {
  return launch(
      w.codes, w.scales, w.offsets, w.super_scales, w.zeros, w.permutation, w.levels,
      metal::dtypes_of(w.scales, w.offsets, w.super_scales, w.zeros, w.permutation, w.levels),
      metal::Int2(w.out_features, w.in_features), metal::Int2(w.bits, w.group_size),
      w.zero_point.value_or(w.levels ? 0 : int64_t{1} << (w.bits - 1)));
}

}  // namespace opkiln::quant
