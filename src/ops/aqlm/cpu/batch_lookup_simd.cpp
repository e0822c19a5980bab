// Prefill for 8-bit codes. An entry of a table is a vector: the products of one codebook entry with
// a group of activations, a token in each lane. So a 2x8 group takes two adds for each vector of
// tokens, where a dense product takes eight multiply-adds.
//
// Only four such tables fit in L1. They meet all of a task's rows, whose sums pass by from L2, so
// the codes are first transposed to lie in that order.
#include "ops/aqlm/cpu/batch_lookup.h"

#include <algorithm>
#include <cstring>

#include "kernels/cpu/blocking.h"
#include "kernels/cpu/transpose.h"
#include "ops/aqlm/cpu/byte_codes.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using namespace cpu::OPKILN_SIMD;
using simd::F32;

constexpr int kQuad = sizeof(uint32_t);  // The codes of a row that are looked up in one pass.
constexpr int kMostGroup = 64;
constexpr int kBlockRows = 64;
constexpr int64_t kMostTaskRows = 6144;

// Where tokens and rows make fewer tasks than this, the columns are cut too. That changes the order
// of the sums, so the number of threads has no say in it.
constexpr int64_t kFewestTasks = 16;
constexpr int64_t kFewestSlabQuads = 16;

struct Workspace {
  F32 tables[kQuad][kEntries];
  F32 x[kMostGroup];
};

void make_table(const float* book, const F32* x, int group, F32* table) {
  constexpr int kAtOnce = 8;
  for (int entry = 0; entry < kEntries; entry += kAtOnce, book += kAtOnce * group) {
    F32 dots[kAtOnce] = {};
    for (int first = 0; first < group; first += 8) {
      OPKILN_UNROLL
      for (int k = 0; k < 8; ++k) {
        OPKILN_UNROLL
        for (int i = 0; i < kAtOnce; ++i) {
          dots[i] = simd::fma(simd::splat(book[i * group + first + k]), x[first + k], dots[i]);
          simd::pin(dots[i]);
        }
      }
    }
    OPKILN_UNROLL
    for (int i = 0; i < kAtOnce; ++i) table[entry + i] = dots[i];
  }
}

// `quads` has a run of kBlockRows for each block, `pitch` apart, and one more that is only loaded.
__attribute__((noinline)) void add_lookups(const F32* tables, const uint32_t* quads, int64_t pitch,
                                           int64_t rows, F32* sums) {
  // Each word is loaded a step before its lookups, or they would fill the scheduler as they wait.
  constexpr int kWords = 4;
  uint64_t words[kWords];
  std::memcpy(words, quads, sizeof(words));
  for (const F32* end = sums + rows; sums != end; quads += pitch) {
    prefetch<0>(quads, 2 * pitch * kQuad, kBlockRows * kQuad);
    prefetch<2>(quads, kBlockRows * kQuad, kBlockRows * kQuad);
#pragma GCC unroll 1
    for (int row = 2 * kWords; row <= kBlockRows; row += 2 * kWords, sums += 2 * kWords) {
      const uint32_t* next = quads + (row < kBlockRows ? row : pitch);
      OPKILN_UNROLL
      for (int i = 0; i < 2 * kWords; ++i) {
        F32 sum = sums[i];
        OPKILN_UNROLL
        for (int byte = 0; byte < kQuad; ++byte) {
          const auto* table = reinterpret_cast<const float*>(tables + byte * kEntries);
          sum += simd::load(entry_of<kLanes>(table, words[i / 2], i % 2 * kQuad + byte));
        }
        sums[i] = sum;
        if (i % 2 == 1) words[i / 2] = simd::load_as<uint64_t>(next + i - 1);
      }
    }
  }
}

class BatchLookup {
 public:
  BatchLookup(const AqlmLinearArgs& args, const AqlmWeight& weight)
      : args_(args),
        weight_(weight),
        x_(args.input),
        quads_(int64_t{weight.groups} * weight.books / kQuad),
        rows_(round_up(weight.rows, kBlockRows)),
        pitch_((quads_ | 1) * kBlockRows),
        batches_(ceil_div(x_.rows, kLanes)),
        slabs_(std::min(ceil_div(kFewestTasks, batches_ * ceil_div(rows_, kMostTaskRows)),
                        ceil_div(quads_, kFewestSlabQuads))) {}

  Status run(Context& context) {
    OPKILN_TRY(widen_codebooks(args_, context, books_));
    OPKILN_TRY(turn_codes(context));

    // Each share of the rows makes the tables again, so cut only to fit L2 and feed the threads.
    const int64_t wanted =
        std::max(ceil_div(rows_, kMostTaskRows), ceil_div(context.threads(), batches_ * slabs_));
    const int64_t share_rows = round_up(ceil_div(rows_, wanted), kBlockRows);
    const int64_t shares = ceil_div(rows_, share_rows);
    const int64_t tasks = batches_ * slabs_ * shares;
    const int64_t workers = std::min<int64_t>(context.threads(), tasks);
    Workspace* spaces = nullptr;
    F32* sums = nullptr;
    OPKILN_TRY(context.scratch(spaces, workers));
    OPKILN_TRY(
        context.scratch(sums, slabs_ > 1 ? batches_ * slabs_ * rows_ : workers * share_rows));

    context.parallel_for(tasks, [&](int64_t task, int worker) {
      const int64_t batch = task % batches_;
      const int64_t slab = task / batches_ % slabs_;
      const int64_t first = task / batches_ / slabs_ * share_rows;
      const int64_t rows = std::min(share_rows, rows_ - first);
      F32* own =
          sums + (slabs_ > 1 ? (batch * slabs_ + slab) * rows_ + first : worker * share_rows);
      sum_slab(batch, slab, first, rows, spaces[worker], own);
      if (slabs_ == 1) store(batch, first, rows, own);
    });
    if (slabs_ == 1) return Status::success();

    const int64_t pieces = ceil_div(rows_, kStoredRows);
    context.parallel_for(batches_ * pieces, [&](int64_t task, int /*worker*/) {
      const int64_t batch = task / pieces;
      const int64_t first = task % pieces * kStoredRows;
      const int64_t rows = std::min<int64_t>(kStoredRows, rows_ - first);
      F32* totals = sums + batch * slabs_ * rows_ + first;
      for (int64_t slab = 1; slab < slabs_; ++slab) {
        for (int64_t row = 0; row < rows; ++row) totals[row] += totals[slab * rows_ + row];
      }
      store(batch, first, rows, totals);
    });
    return Status::success();
  }

 private:
  static constexpr int kStoredRows = 256;

  // Fills transposed_[block][quad][row]. Rows past the last repeat it.
  Status turn_codes(Context& context) {
    const int64_t blocks = rows_ / kBlockRows;
    OPKILN_TRY(context.scratch(transposed_, (blocks + 1) * pitch_));
    const int64_t stride = quads_ * kQuad;
    const cpu::ShrinkingTasks tasks(blocks, kBlockRows * stride, context.threads());
    context.parallel_for(tasks.count(), [&](int64_t task, int /*worker*/) {
      for (auto [block, end] = tasks.range(task); block < end; ++block) turn_block(block);
    });
    return Status::success();
  }

  void turn_block(int64_t block) const {
    constexpr int kSquareBytes = kLanes * sizeof(U32);
    const int64_t stride = quads_ * kQuad;
    const uint8_t* codes = args_.codes.as<uint8_t>() + block * kBlockRows * stride;
    const int64_t last_row = weight_.rows - 1 - block * kBlockRows;
    int64_t ahead = kBlockRows * stride;
    for (int64_t next = 0; next < quads_; next += kLanes) {
      const int64_t quad = std::min(next, quads_ - kLanes);
      uint32_t* target = transposed_ + block * pitch_ + quad * kBlockRows;
      for (int row = 0; row < kBlockRows; row += kLanes, ahead += kSquareBytes) {
        prefetch<2>(codes, ahead, kSquareBytes);
        prefetch(target + row * kLanes, 4096, kSquareBytes);
        U32 square[kLanes];
        OPKILN_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          const int64_t source = std::min<int64_t>(row + i, last_row);
          square[i] = simd::load_as<U32>(codes + source * stride + quad * kQuad);
        }
        transpose(square);
        OPKILN_UNROLL
        for (int i = 0; i < kLanes; ++i) simd::store(target + i * kBlockRows + row, square[i]);
      }
    }
  }

  // Tokens past the last are zeros.
  void load_group(int64_t batch, int64_t index, F32* x) const {
    const int group = weight_.in_group;
    std::fill_n(x, group, F32{});
    for (int t = 0; t < std::min<int64_t>(kLanes, x_.rows - batch * kLanes); ++t) {
      float values[kMostGroup];
      x_.load(batch * kLanes + t, index * group, group, values);
      for (int k = 0; k < group; ++k) x[k][t] = values[k];
    }
  }

  void sum_slab(int64_t batch, int64_t slab, int64_t first_row, int64_t rows, Workspace& space,
                F32* sums) const {
    const int group = weight_.in_group;
    const int64_t begin = quads_ * slab / slabs_ * kQuad;
    const int64_t end = quads_ * (slab + 1) / slabs_ * kQuad;
    std::fill_n(sums, rows, F32{});
    for (int64_t position = begin; position < end; ++position) {
      const int64_t book = position % weight_.books;
      if (book == 0 || position == begin) load_group(batch, position / weight_.books, space.x);
      make_table(books_ + book * kEntries * group, space.x, group, space.tables[position % kQuad]);
      if (position % kQuad != kQuad - 1) continue;
      add_lookups(space.tables[0],
                  transposed_ + first_row / kBlockRows * pitch_ + position / kQuad * kBlockRows,
                  pitch_, rows, sums);
    }
  }

  void store(int64_t batch, int64_t first_row, int64_t rows, const F32* sums) const {
    const int64_t tokens = std::min<int64_t>(kLanes, x_.rows - batch * kLanes);
    for (int64_t row = 0; row < rows; row += kBlockRows) {
      float scales[kBlockRows];
      scales_as_row(args_).load(0, first_row + row, kBlockRows, scales);
      float by_token[kLanes][kBlockRows];
      for (int lane = 0; lane < kBlockRows; lane += kLanes) {
        U32 square[kLanes];
        OPKILN_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = bit_cast<U32>(sums[row + lane + i]);
        transpose(square);
        OPKILN_UNROLL
        for (int t = 0; t < kLanes; ++t) {
          simd::store(by_token[t] + lane, bit_cast<F32>(square[t]) * simd::load(scales + lane));
        }
      }
      store_sums<kBlockRows>(by_token[0], tokens, args_.bias, FloatRows(args_.output),
                             batch * kLanes, first_row + row);
    }
  }

  const AqlmLinearArgs& args_;
  const AqlmWeight& weight_;
  const FloatRows x_;
  const int64_t quads_;
  const int64_t rows_;
  const int64_t pitch_;  // Of transposed_'s blocks. An odd count spreads them over the cache.
  const int64_t batches_;
  const int64_t slabs_;
  float* books_ = nullptr;
  uint32_t* transposed_ = nullptr;
};

}  // namespace

bool batch_lookup_pays(const AqlmWeight& weight, int64_t tokens) {
  const int64_t stride = int64_t{weight.groups} * weight.books;
  const int group = weight.in_group;
  // With Arm's four lanes, a lookup takes more instructions than the multiply-adds that it saves.
  if (kLanes == 4 || weight.code_bytes != 1 || weight.out_group != 1 || group % 8 != 0 ||
      group > kMostGroup || stride % kQuad != 0 || stride < kQuad * kLanes) {
    return false;
  }
  // The measured costs of one position of the codes, in lookups.
  const double rows = weight.rows;
  const double batches = static_cast<double>(ceil_div(tokens, kLanes));
  const double by_lookup = batches * (170 * group + rows) + 0.4 * rows;
  const double by_expanding =
      rows * group * (0.42 * static_cast<double>(tokens) / kLanes / weight.books + 0.2);
  return tokens > 1 && by_lookup < by_expanding;
}

Status multiply_by_batch_lookup(const AqlmLinearArgs& args, const AqlmWeight& weight,
                                Context& context) {
  return BatchLookup(args, weight).run(context);
}

}  // namespace opkiln::ops::OPKILN_SIMD
