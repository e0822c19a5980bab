#pragma once

#include <cstdint>

#include "opkiln/op.h"
#include "opkiln/packed_weight.h"

namespace opkiln::ops {

struct EmbeddingArgs : quant::PackedWeightArgs {
  TensorView indices;
  DType dtype = DType::kFloat32;
  TensorView rows;
};

OPKILN_HOST_DEVICE inline int64_t load_index(const void* indices, DType dtype, int64_t position) {
  return dtype == DType::kInt32 ? static_cast<const int32_t*>(indices)[position]
                                : static_cast<const int64_t*>(indices)[position];
}

Status check_indices(const EmbeddingArgs& args);

OPKILN_DECLARE_SIMD(Status embedding(const EmbeddingArgs& args, Context& context))

}  // namespace opkiln::ops
