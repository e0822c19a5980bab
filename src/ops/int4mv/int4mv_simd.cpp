// Sixteen bytes of sixteen rows, transposed as 32-bit words, are a 4-bit tile whose nibbles are in
// column order. So for several tokens this op is a TileMatrix, and linear's kernels do the rest.
#include "ops/int4mv/int4mv.h"

#include <algorithm>
#include <cstring>

#include "kernels/cpu/float_rows.h"
#include "kernels/cpu/transpose.h"
#include "ops/int4mv/one_token.h"
#include "quant/cpu/matmul.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using namespace quant::OPKILN_SIMD;
using cpu::OPKILN_SIMD::every_other;
using cpu::OPKILN_SIMD::Lanes;
using cpu::OPKILN_SIMD::prefetch;
using cpu::OPKILN_SIMD::transpose;
using quant::kTileRows;

// One vector from each row holds this many tiles.
constexpr int kTilesPerVector = kLanes / 4;
constexpr int64_t kVectorBytes = sizeof(U32);

// Makes kTilesPerVector tiles from one vector of each of sixteen rows.
void make_tiles(const uint8_t* source, int64_t stride, uint32_t* lines) {
  for (int lane = 0; lane < kTileRows; lane += kLanes) {
    U32 rows[kLanes];
    OPKILN_UNROLL
    for (int row = 0; row < kLanes; ++row, source += stride) rows[row] = simd::load_as<U32>(source);
    transpose(rows);
    OPKILN_UNROLL
    for (int line = 0; line < kLanes; ++line)
      simd::store(lines + line * kTileRows + lane, rows[line]);
  }
}

class PlainMatrix final : public TileMatrix {
 public:
  explicit PlainMatrix(const Int4mvArgs& args)
      : TileMatrix(args.b.size(0), args.a.size(-1), 4, 8, args.group_size), args_(args) {
    has_offsets = true;
    nibbles_in_order = true;
  }

  void load(int64_t row_tile, int64_t index, Chunk& chunk) const override {
    const int64_t first_row = row_tile * kTileRows;
    const int64_t present = std::min<int64_t>(rows - first_row, kTileRows);
    chunk.steps = chunk_steps(index);
    chunk.tiles = chunk.spare_tiles;
    load_tiles(first_row, present, index, chunk);
    visit_float(args_.scales_and_zeros.dtype,
                [&](auto zero) { load_groups<decltype(zero)>(first_row, present, index, chunk); });
  }

 private:
  void load_tiles(int64_t first_row, int64_t present, int64_t index, Chunk& chunk) const {
    const int64_t stride = columns / 2;
    const uint8_t* block = args_.b.as<uint8_t>() + first_row * stride;
    const int tiles = chunk.steps >> step_shift;
    int64_t byte = index * chunk_columns() / 2;
    // The next sixteen rows, in address order, at the pace at which these are used.
    chunk.upcoming = reinterpret_cast<uintptr_t>(block) + (stride + byte) * kTileRows;
    for (int tile = 0; tile < tiles; tile += kTilesPerVector, byte += kVectorBytes) {
      uint32_t* lines = chunk.spare_tiles + tile * 4 * kTileRows;
      if (present == kTileRows && byte + kVectorBytes <= stride) {
        make_tiles(block + byte, stride, lines);
        continue;
      }
      uint8_t edge[kTileRows * kVectorBytes] = {};
      for (int64_t row = 0; row < present; ++row) {
        std::memcpy(edge + row * kVectorBytes, block + row * stride + byte,
                    std::min(kVectorBytes, stride - byte));
      }
      make_tiles(edge, kVectorBytes, lines);
    }
  }

  template <class T>
  void load_groups(int64_t first_row, int64_t present, int64_t index, Chunk& chunk) const {
    const TensorView& groups = args_.scales_and_zeros;
    T edge[2 * kTileRows] = {};
    for_each_step(index, chunk.steps, steps_per_group, groups.size(0),
                  [&](int step, int64_t group) {
                    const T* pairs = groups.as<T>() + (group * rows + first_row) * 2;
                    prefetch<2>(pairs, 2 * sizeof(edge), sizeof(edge));
                    if (present < kTileRows)
                      pairs = static_cast<T*>(std::memcpy(edge, pairs, present * 2 * sizeof(T)));
                    OPKILN_UNROLL
                    for (int lane = 0; lane < kTileRows; lane += kLanes) {
                      const F32 first = simd::load(pairs + 2 * lane);
                      const F32 second = simd::load(pairs + 2 * lane + kLanes);
                      simd::store(&chunk.scales.converted[step][lane],
                                  every_other<0>(first, second, Lanes{}));
                      simd::store(&chunk.offsets.converted[step][lane],
                                  every_other<1>(first, second, Lanes{}));
                    }
                  });
  }

  const Int4mvArgs& args_;
};

}  // namespace

Status int4mv(const Int4mvArgs& args, Context& context) {
  if (suits_one_token(args)) return multiply_one_token(args, context);
  return matmul_float(args.a, PlainMatrix(args), std::nullopt, args.c, context);
}

}  // namespace opkiln::ops::OPKILN_SIMD
