#include "ops/embedding/embedding.h"

#include <cinttypes>

namespace opkiln::ops {
namespace {

Status embedding_reference(const EmbeddingArgs& args, Context& context) {
  OPKILN_TRY(check_indices(args));
  const quant::PackedWeight weight(args);
  context.parallel_for(args.indices.numel(), [&](int64_t position, int /*worker*/) {
    const int64_t row = load_index(args.indices.data, args.indices.dtype, position);
    for (int64_t k = 0; k < weight.columns; ++k) {
      store_float(args.rows.data, args.dtype, position * weight.columns + weight.feature(k),
                  weight.value(row, k));
    }
  });
  return Status::success();
}

}  // namespace

Status check_indices(const EmbeddingArgs& args) {
  const int64_t count = args.indices.numel();
  for (int64_t position = 0; position < count; ++position) {
    const int64_t index = load_index(args.indices.data, args.indices.dtype, position);
    OPKILN_REQUIRE(index >= 0 && index < args.out_features,
                   "indices must be from 0 to %" PRId64 ", got %" PRId64 " at position %" PRId64,
                   args.out_features - 1, index, position);
  }
  return Status::success();
}

OPKILN_OP(embedding, EmbeddingArgs) {
  op.doc("Dequantizes chosen rows of a packed weight, the same one that linear takes.");
  op.input(&EmbeddingArgs::indices, "indices", "[...]", DType::kInt32 | DType::kInt64,
           "The rows to read. One out of range is an error on the CPU, and gives zeros on a GPU.")
      .batchable();
  op.dtype(&EmbeddingArgs::dtype, "dtype", kFloats, "The dtype of the result.");
  quant::declare_packed_weight(op);
  op.output(&EmbeddingArgs::rows, "rows", "[..., in_features]", dtype_of("dtype"),
            "One row for each index.");
  op.kernel(Device::kCpu, embedding_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(embedding));
}

}  // namespace opkiln::ops
