#include <algorithm>
#include <cstring>

#include "opkiln/op.h"
#include "opkiln/packed_layout.h"
#include "quant/visit_bits.h"

namespace opkiln::ops {
namespace {

using quant::kTileColumns;
using quant::kTileRows;

struct PackArgs {
  TensorView codes;
  int64_t bits = 0;
  TensorView tiles;
};

template <int Bits>
void pack_row(const uint8_t* codes, int64_t columns, uint32_t* words) {
  for (int64_t first = 0; first < columns; first += kTileColumns, words += Bits * kTileRows) {
    uint8_t padded[kTileColumns] = {};
    std::memcpy(padded, codes + first, std::min<int64_t>(kTileColumns, columns - first));
#pragma GCC unroll 32
    for (int k = 0; k < kTileColumns; ++k) quant::write_code(words, Bits, k, padded[k]);
  }
}

Status pack_codes(const PackArgs& args, Context& context) {
  const uint8_t* codes = args.codes.as<uint8_t>();
  const int64_t rows = args.codes.size(0);
  const int64_t columns = args.codes.size(1);
  const int64_t count = args.codes.numel();
  if (count == 0) return Status::success();
  uint8_t greatest = 0;
  for (int64_t index = 0; index < count; ++index) greatest = std::max(greatest, codes[index]);
  const auto bits = static_cast<int>(args.bits);
  OPKILN_REQUIRE(greatest < (1 << bits), "codes must be from 0 to %d at %d bits, got %d",
                 (1 << bits) - 1, bits, greatest);

  const auto pack = quant::visit_bits(bits, [](auto width) { return &pack_row<width()>; });
  context.parallel_for(args.tiles.size(0), [&](int64_t row_tile, int /*worker*/) {
    uint32_t* words = args.tiles.as<uint32_t>() + row_tile * args.tiles.stride(0);
    std::fill_n(words, args.tiles.stride(0), 0U);
    for (int64_t row = row_tile * kTileRows; row < std::min(rows, (row_tile + 1) * kTileRows);
         ++row) {
      pack(codes + row * columns, columns, words + row % kTileRows);
    }
  });
  return Status::success();
}

}  // namespace

OPKILN_OP(_pack_codes, PackArgs) {
  op.doc("Lays codes out as tiles, padded with zeros.");
  op.input(&PackArgs::codes, "codes", "[N, K]", DType::kUInt8, "One code in each byte.");
  op.scalar(&PackArgs::bits, "bits", "The width of a code.").range(1, 8);
  op.output(&PackArgs::tiles, "tiles", "[ceil_div(N, 16), ceil_div(K, 32), bits, 16]",
            DType::kInt32, "The tiles.");
  op.kernel(Device::kCpu, pack_codes);
}

}  // namespace opkiln::ops
