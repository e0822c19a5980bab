// Flash attention with a query in each lane. Softmax then reduces across vectors and never within
// one. This is the walk over tiles of queries and spans of keys, and `Products` the arithmetic.
#pragma once

#include <algorithm>

#include "kernels/cpu/amx_kernel.h"
#include "kernels/cpu/blocking.h"
#include "kernels/cpu/transpose.h"
#include "ops/sdpa/rows.h"

namespace opkiln::ops::OPKILN_SIMD {

// A task's tiles share the copying of each span of keys and values.
inline constexpr int kMostTaskQueries = 384;
inline constexpr int kSpanKeys = 128;

// In floats, and padded with zeros as the products need.
struct Sizes {
  int64_t head;
  int64_t value;
  // An odd number of cache lines, so that a column of rows spreads over all sets.
  int64_t pitch;
};

// The state of some queries, from one span of keys to the next. Each array has a lane for each.
struct Tile {
  int64_t first;
  int64_t count;
  float* queries;
  float* sums;
  float* most;    // The greatest score so far,
  float* totals;  // and the sum of the weights relative to it.
};

struct Span {
  float* keys;  // Rows of floats.
  float* values;
  float* scores;  // A row for each key, and a lane for each query of a tile.
  float* biases;
};

// Up to kMostTaskQueries queries of one head.
template <class Products>
class Task {
 public:
  static constexpr int kTileQueries = Products::kTileQueries;
  static constexpr int kRows = Products::kRows;

  static Sizes sizes_of(const SdpaArgs& args) {
    const int64_t head = round_up(args.head_size, Products::kDepth);
    const int64_t value = round_up(args.value_size, kRows);
    return {head, value, round_up(std::max(head, value), 16) | 16};
  }

  static int64_t workspace_floats(const Sizes& sizes, int64_t tiles) {
    return Products::workspace_floats(sizes) + 2 * kSpanKeys * (sizes.pitch + kTileQueries) +
           staging_floats(sizes) + tiles * tile_floats(sizes);
  }

  Task(const SdpaArgs& args, const Products& products, int64_t head, int64_t first, int64_t end,
       float* workspace)
      : args_(args),
        head_(args, head),
        sizes_(sizes_of(args)),
        first_(first),
        end_(end),
        products_(products),
        span_(span_at(workspace + Products::workspace_floats(sizes_))),
        staging_(span_.biases + kSpanKeys * kTileQueries),
        tiles_(staging_ + staging_floats(sizes_)) {}

  void run() const {
    for (int64_t row = first_; row < end_; row += kTileQueries) start(tile_at(row));
    const int64_t keys = args_.keys_for(end_ - 1);
    for (int64_t first_key = 0; first_key < keys; first_key += kSpanKeys) {
      const int64_t span = std::min<int64_t>(kSpanKeys, keys - first_key);
      copy_span(first_key, span);
      for (int64_t row = first_; row < end_; row += kTileQueries) {
        const Tile tile = tile_at(row);
        const int64_t count = std::min(span, args_.keys_for(row + tile.count - 1) - first_key);
        if (count <= 0) continue;
        products_.add_span(tile, span_, count, write_biases(tile, first_key, count));
      }
    }
    for (int64_t row = first_; row < end_; row += kTileQueries) finish(tile_at(row));
  }

 private:
  static int64_t tile_floats(const Sizes& sizes) {
    return (sizes.head + sizes.value + 2) * kTileQueries;
  }

  static int64_t staging_floats(const Sizes& sizes) {
    return std::max<int64_t>(sizes.pitch, kSpanKeys) * kTileQueries;
  }

  Span span_at(float* keys) const {
    float* values = keys + kSpanKeys * sizes_.pitch;
    float* scores = values + kSpanKeys * sizes_.pitch;
    return {keys, values, scores, scores + kSpanKeys * kTileQueries};
  }

  Tile tile_at(int64_t row) const {
    float* queries = tiles_ + (row - first_) / kTileQueries * tile_floats(sizes_);
    float* sums = queries + sizes_.head * kTileQueries;
    float* most = sums + sizes_.value * kTileQueries;
    const int64_t count = std::min<int64_t>(kTileQueries, end_ - row);
    return {row, count, queries, sums, most, most + kTileQueries};
  }

  // Reads `columns` elements for each of the tile's queries, and gives each query a lane.
  void gather(const TensorView& tensor, HeadRows rows, const Tile& tile, int64_t columns,
              float* target) const {
    const int64_t lanes = round_up(tile.count, simd::kLanes);
    for (int64_t row = 0; row < tile.count; ++row) {
      read_floats(tensor, rows[tile.first + row], columns, staging_ + row * columns);
    }
    std::fill(staging_ + tile.count * columns, staging_ + lanes * columns, 0.0F);
    cpu::OPKILN_SIMD::copy_transposed(staging_, columns, target, kTileQueries, lanes, columns);
  }

  void start(const Tile& tile) const {
    std::fill_n(tile.queries, tile_floats(sizes_), 0.0F);
    std::fill_n(tile.most, kTileQueries, -INFINITY);
    gather(args_.query, head_.query, tile, args_.head_size, tile.queries);
    products_.take_queries(tile, staging_);
  }

  void copy_span(int64_t first_key, int64_t count) const {
    for (int64_t at = 0; at < count; ++at) {
      float* key = span_.keys + at * sizes_.pitch;
      float* value = span_.values + at * sizes_.pitch;
      read_floats(args_.key, head_.key[first_key + at], args_.head_size, key);
      read_floats(args_.value, head_.value[first_key + at], args_.value_size, value);
      std::fill(key + args_.head_size, key + sizes_.head, 0.0F);
      std::fill(value + args_.value_size, value + sizes_.value, 0.0F);
    }
    for (float* rows : {span_.keys, span_.values}) {
      std::fill(rows + count * sizes_.pitch, rows + round_up(count, kRows) * sizes_.pitch, 0.0F);
    }
    products_.take_span(span_, count);
  }

  // Sets what is added to the scores of the span's first `count` keys, and of those that pad them
  // to whole kRows. Returns false if that is nothing.
  bool write_biases(const Tile& tile, int64_t first_key, int64_t count) const {
    const bool meets_diagonal = args_.causal && first_key + count - 1 > tile.first;
    if (!args_.mask && !meets_diagonal && count % kRows == 0) return false;
    if (args_.mask) {
      gather(*args_.mask, {head_.mask.first + first_key, head_.mask.pitch}, tile, count,
             span_.biases);
    } else {
      std::fill_n(span_.biases, count * kTileQueries, 0.0F);
    }
    std::fill(span_.biases + count * kTileQueries,
              span_.biases + round_up(count, kRows) * kTileQueries, -INFINITY);
    for (int64_t at = 0; meets_diagonal && at < count; ++at) {
      const int64_t earlier = std::max<int64_t>(first_key + at - tile.first, 0);
      std::fill_n(span_.biases + at * kTileQueries, earlier, -INFINITY);
    }
    return true;
  }

  void finish(const Tile& tile) const {
    const int64_t size = args_.value_size;
    const simd::F32 masked = simd::splat(args_.masked_result());
    for (int64_t lane = 0; lane < tile.count; lane += simd::kLanes) {
      const simd::F32 total = simd::load(tile.totals + lane);
      const simd::F32 inverse = 1.0F / total;
      for (int64_t d = 0; d < size; ++d) {
        float* sum = tile.sums + d * kTileQueries + lane;
        simd::store(sum, total == 0.0F ? masked : simd::load(sum) * inverse);
      }
    }
    cpu::OPKILN_SIMD::copy_transposed(tile.sums, kTileQueries, staging_, size, size,
                                      round_up(tile.count, simd::kLanes));
    for (int64_t row = 0; row < tile.count; ++row) {
      write_floats(args_.y, head_.y[tile.first + row], size, staging_ + row * size);
    }
  }

  const SdpaArgs& args_;
  const Head head_;
  const Sizes sizes_;
  const int64_t first_;
  const int64_t end_;
  const Products& products_;
  const Span span_;
  float* const staging_;  // A row for each query, on the way to or from a tile.
  float* const tiles_;
};

// Each task makes its Products from the scale, the sizes, its workspace and `settings`.
template <class Products, class... Settings>
Status sdpa_by_tiles(const SdpaArgs& args, Context& context, const Settings&... settings) {
  const int64_t queries = args.queries();
  const int64_t heads = args.batches() * args.heads;
  const int64_t block = cpu::tokens_per_task(queries, kMostTaskQueries, Products::kTileQueries,
                                             heads, context.threads());
  const int64_t blocks = ceil_div(queries, block);
  const Sizes sizes = Task<Products>::sizes_of(args);
  const int64_t floats = Task<Products>::workspace_floats(sizes, block / Products::kTileQueries);
  const int64_t pitch = cpu::worker_pitch<float>(round_up(floats, 16));
  float* workspaces = nullptr;
  OPKILN_TRY(context.scratch(workspaces, pitch * context.threads()));
  context.parallel_for(heads * blocks, [&](int64_t task, int worker) {
    // Under a causal mask the last queries take longest, so they go first.
    const int64_t first = (blocks - 1 - task % blocks) * block;
    float* workspace = workspaces + worker * pitch;
    const Products products(static_cast<float>(args.scale), sizes, workspace, settings...);
    Task<Products>(args, products, task / blocks, first, std::min(first + block, queries),
                   workspace)
        .run();
  });
  return Status::success();
}

// Both products are of bfloat16 values. Nothing may be empty but the keys.
Status sdpa_amx(const SdpaArgs& args, Context& context, const cpu::AmxKernel& kernel);

}  // namespace opkiln::ops::OPKILN_SIMD
