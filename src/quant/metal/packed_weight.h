#pragma once

#include <algorithm>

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

// The kernel of OPKILN_EACH_WIDTH for this weight, and the SIMD groups that it can keep busy.
inline const char* vector_function(const PackedWeightArgs& w) {
  constexpr const char* kByWidth[] = {"vector_1", "vector_2", "vector_3", "vector_4",
                                      "vector_5", "vector_6", "vector_7", "vector_8"};
  return w.levels ? "vector_levels" : kByWidth[w.bits - 1];
}

inline int64_t vector_simdgroups(const PackedWeightArgs& w) {
  return std::clamp<int64_t>(ceil_div(w.in_features, 8 * kTileColumns), 1,
                             tiles::kVectorSimdgroups);
}

}  // namespace opkiln::quant
