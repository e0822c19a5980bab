#include "ops/embedding/embedding.h"

#include <algorithm>

#include "kernels/cpu/float_rows.h"
#include "quant/cpu/dequantize_row.h"

namespace opkiln::ops::OPKILN_SIMD {

Status embedding(const EmbeddingArgs& args, Context& context) {
  OPKILN_TRY(check_indices(args));
  constexpr int64_t kPieceTiles = 16;
  const quant::PackedWeight weight(args);
  const cpu::OPKILN_SIMD::FloatRows rows(args.rows, weight.permutation);
  context.parallel_ranges(rows.rows, 32768 / (rows.columns + 1), [&](int64_t begin, int64_t end) {
    float values[kPieceTiles * quant::kTileColumns];
    for (int64_t position = begin; position < end; ++position) {
      const int64_t row = load_index(args.indices.data, args.indices.dtype, position);
      for (int64_t tile = 0; tile < weight.column_tiles; tile += kPieceTiles) {
        const int64_t tiles = std::min(kPieceTiles, weight.column_tiles - tile);
        quant::OPKILN_SIMD::dequantize_row(weight, row, tile, tiles, values);
        rows.store(position, tile * quant::kTileColumns, tiles * quant::kTileColumns, values);
      }
    }
  });
  return Status::success();
}

}  // namespace opkiln::ops::OPKILN_SIMD
