// Decode for 8-bit codes. Each byte position of a row of codes has a table: the dot products of
// its group of activations with all 256 entries of its codebook. A row's result is then a sum of
// lookups, one for each byte.
//
// A task makes the tables of one slab of positions, which stay in L2, and walks its rows a block
// at a time. A block meets a few tables at once, which stay in L1 for all its rows.
#include "ops/aqlm/cpu/lookup.h"

#include <algorithm>
#include <cstring>

#include "kernels/cpu/float_rows.h"
#include "opkiln/simd.h"
#include "ops/aqlm/cpu/direct.h"
#include "ops/aqlm/cpu/tables.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using namespace cpu::OPKILN_SIMD;
using simd::F32;
using simd::kLanes;

constexpr int kMostGroup = 64;

template <class Body>
auto visit_tables(const Body& body) {
#if defined(__AVX512F__)
  if (PermutedTables::available()) return body(PermutedTables{});
#endif
  return body(LoadedTables{});
}

// `columns` is one codebook, transposed.
template <class Tables>
void make_table(const Table* columns, const float* x, int group, Table& table) {
  constexpr int kVectors = 8;
  for (int first = 0; first < kEntries; first += kVectors * kLanes) {
    F32 dots[kVectors] = {};
    for (int k = 0; k < group; ++k) {
      const F32 value = simd::splat(x[k]);
      OPKILN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        dots[v] = simd::fma(simd::load(columns[k] + first + v * kLanes), value, dots[v]);
      }
    }
    Tables::store(table, first, dots);
    Tables::store(table, first + 4 * kLanes, dots + 4);
  }
}

// A small codebook repeats to fill the table, which takes each code modulo its entries.
void transpose_codebook(const AqlmWeight& weight, int book, Table* columns) {
  visit_float(weight.codebook_dtype, [&](auto zero) {
    using T = decltype(zero);
    const T* values = static_cast<const T*>(weight.codebooks) + weight.first_value(book, 0, 0);
    const int group = weight.in_group;
    const int mask = weight.entries - 1;
    for (int k = 0; k < group; ++k) {
      for (int code = 0; code < kEntries; ++code) {
        columns[k][code] = values[(code & mask) * group + k];
      }
    }
  });
}

template <class Tables>
struct Workspace {
  Table tables[Tables::kSlabBytes];
  Pieces pieces;
};

template <class Tables>
void sum_block(const Block& block, Workspace<Tables>& space, float* sums) {
  std::fill_n(sums, kBlockRows, 0.0F);
  for (int byte = 0; byte < block.bytes; byte += kPieceBytes) {
    if (byte % kLineBytes == 0) Tables::copy(block, byte, space.pieces);
    const Piece& piece = space.pieces[byte % kLineBytes / kPieceBytes];
    Tables::add(space.tables + byte, block, byte, piece, sums);
  }
  Tables::finish(sums);
}

template <class Tables>
Status multiply(const AqlmLinearArgs& args, const AqlmWeight& weight, Context& context) {
  constexpr int kSlabBytes = Tables::kSlabBytes;
  const FloatRows x(args.input);
  const int group = weight.in_group;
  const int64_t stride = int64_t{weight.groups} * weight.books;
  const int64_t slabs = ceil_div(stride, kSlabBytes);
  const int64_t blocks = ceil_div(weight.rows, kBlockRows);
  // Each share of the rows makes its slab's tables again, so cut only to feed the threads.
  const int64_t wanted = context.threads() > 1 ? 2 * int64_t{context.threads()} : 1;
  const int64_t share_blocks =
      ceil_div(blocks, ceil_div(wanted, std::max<int64_t>(x.rows * slabs, 1)));
  const int64_t shares = ceil_div(blocks, share_blocks);
  const int64_t tasks = x.rows * slabs * shares;

  Table* columns = nullptr;
  Workspace<Tables>* spaces = nullptr;
  float* partials = nullptr;
  OPKILN_TRY(context.scratch(columns, int64_t{weight.books} * group));
  OPKILN_TRY(context.scratch(spaces, std::min<int64_t>(context.threads(), tasks)));
  OPKILN_TRY(context.scratch(partials, x.rows * blocks * slabs * kBlockRows));
  const auto partial = [&](int64_t token, int64_t block, int64_t slab) {
    return partials + ((token * slabs + slab) * blocks + block) * kBlockRows;
  };

  context.parallel_ranges(weight.books, kMostGroup / group, [&](int64_t begin, int64_t end) {
    for (int64_t book = begin; book < end; ++book) {
      transpose_codebook(weight, static_cast<int>(book), columns + book * group);
    }
  });

  context.parallel_for(tasks, [&](int64_t task, int worker) {
    const int64_t token = task % x.rows;
    const int64_t slab = task / x.rows % slabs;
    const int64_t first_block = task / x.rows / slabs * share_blocks;
    const int64_t first_byte = slab * kSlabBytes;
    const auto bytes = static_cast<int>(std::min<int64_t>(stride - first_byte, kSlabBytes));
    const uint8_t* slab_codes = args.codes.as<uint8_t>() + first_byte;
    Workspace<Tables>& space = spaces[worker];
    for (int byte = 0; byte < bytes; ++byte) {
      const int64_t position = first_byte + byte;
      // The first block has no block before it to prefetch its codes.
      prefetch<2>(slab_codes, (first_block * kBlockRows + byte) * stride, kSlabBytes);
      float values[kMostGroup];
      x.load(token, position / weight.books * group, group, values);
      make_table<Tables>(columns + position % weight.books * group, values, group,
                         space.tables[byte]);
    }
    std::memset(space.tables + bytes, 0, (round_up(bytes, kPieceBytes) - bytes) * sizeof(Table));
    for (int64_t block = first_block; block < std::min(first_block + share_blocks, blocks);
         ++block) {
      const int64_t row = block * kBlockRows;
      const auto rows = static_cast<int>(std::min<int64_t>(weight.rows - row, kBlockRows));
      sum_block<Tables>({slab_codes + row * stride, stride, rows, bytes}, space,
                        partial(token, block, slab));
    }
  });

  const FloatRows scales = scales_as_row(args);
  context.parallel_ranges(x.rows * blocks, 512 / (slabs + 1), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t token = index / blocks;
      const int64_t block = index % blocks;
      float sums[kBlockRows];
      scales.load(0, block * kBlockRows, kBlockRows, sums);
      for (int row = 0; row < kBlockRows; row += kLanes) {
        F32 sum = {};
        for (int64_t slab = 0; slab < slabs; ++slab) {
          sum += simd::load(partial(token, block, slab) + row);
        }
        simd::store(sums + row, sum * simd::load(sums + row));
      }
      store_sums<kBlockRows>(sums, 1, args.bias, FloatRows(args.output), token, block * kBlockRows);
    }
  });
  return Status::success();
}

}  // namespace

bool lookup_pays(const AqlmWeight& weight, int64_t tokens) {
  const int most_tokens = visit_tables([&](auto tables) {
    if (!suits_direct(weight, tokens)) return tables.kMostTokens;
    return tables.kBeatsDirect ? 1 : 0;
  });
  // With fewer rows than entries, making the tables is more work than the product itself.
  return weight.code_bytes == 1 && weight.out_group == 1 && weight.in_group <= kMostGroup &&
         weight.rows >= kEntries && tokens <= most_tokens * ceil_div(weight.in_group, 8);
}

Status multiply_by_lookup(const AqlmLinearArgs& args, const AqlmWeight& weight, Context& context) {
  return visit_tables(
      [&](auto tables) { return multiply<decltype(tables)>(args, weight, context); });
}

}  // namespace opkiln::ops::OPKILN_SIMD
