// Flash attention with a query in each lane. Softmax then reduces across vectors and never within
// one, and both products broadcast keys and values from plain rows, which need no transposing.
#include <algorithm>

#include "kernels/cpu/blocking.h"
#include "kernels/cpu/transpose.h"
#include "ops/sdpa/rows.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using cpu::OPKILN_SIMD::copy_transposed;
using simd::F32;
using simd::kLanes;

// A product keeps kRows x kVectors sums in registers. The rows are keys, or features of values.
constexpr int kVectors = 3;
constexpr int kRows = simd::kRegisters / 4;
constexpr int kTileQueries = kVectors * kLanes;
// A task's tiles share the copying of each span of keys and values.
constexpr int kMostTaskQueries = 384;
constexpr int kSpanKeys = 128;
constexpr int kMostQueriesByRows = kLanes / 4 + 1;

// sums[r] += the sum over i < depth of scalars[r * row_pitch + i * step] * row i of `tile`.
template <int Vectors>
OPKILN_ALWAYS_INLINE void multiply(const float* scalars, int64_t row_pitch, int64_t step,
                                   const float* tile, int64_t depth, F32 (&sums)[kRows][Vectors]) {
#pragma GCC unroll 2
  for (int64_t i = 0; i < depth; ++i, scalars += step, tile += kTileQueries) {
    F32 lanes[Vectors];
    OPKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) lanes[v] = simd::load(tile + v * kLanes);
    OPKILN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const F32 scalar = simd::splat(scalars[r * row_pitch]);
      OPKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = simd::fma(lanes[v], scalar, sums[r][v]);
    }
  }
}

template <int Vectors, class Body>
OPKILN_ALWAYS_INLINE void for_each_sum(const Body& body) {
  OPKILN_UNROLL
  for (int r = 0; r < kRows; ++r) {
    OPKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) body(r, v, r * kTileQueries + v * kLanes);
  }
}

// Sizes in floats. Each array named a tile has rows of kTileQueries.
struct Sizes {
  int64_t head;
  int64_t value;  // In whole kRows.
  // An odd number of cache lines, so that a column of rows spreads over all sets.
  int64_t pitch;

  explicit Sizes(const SdpaArgs& args)
      : head(args.head_size),
        value(round_up(args.value_size, kRows)),
        pitch(round_up(std::max(head, value), 16) | 16) {}

  int64_t tile() const { return (head + value + 2) * kTileQueries; }
  int64_t staging() const { return std::max<int64_t>(pitch, kSpanKeys) * kTileQueries; }
  int64_t workspace(int64_t tiles) const {
    return 2 * kSpanKeys * (pitch + kTileQueries) + staging() + tiles * tile();
  }
};

// The state of up to kTileQueries queries, from one span of keys to the next.
struct Tile {
  int64_t first;
  int64_t count;
  float* queries;
  float* sums;
  float* most;    // The greatest score so far,
  float* totals;  // and the sum of the weights relative to it.
};

// Up to kMostTaskQueries queries of one head.
class Task {
 public:
  Task(const SdpaArgs& args, int64_t head, int64_t first, int64_t end, float* workspace)
      : args_(args),
        head_(args, head),
        sizes_(args),
        first_(first),
        end_(end),
        keys_(workspace),
        values_(keys_ + kSpanKeys * sizes_.pitch),
        scores_(values_ + kSpanKeys * sizes_.pitch),
        biases_(scores_ + kSpanKeys * kTileQueries),
        staging_(biases_ + kSpanKeys * kTileQueries),
        tiles_(staging_ + sizes_.staging()) {}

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
        const bool has_biases = write_biases(tile, first_key, count);
        cpu::visit_count<kVectors>(ceil_div(tile.count, kLanes), [&](auto vectors) {
          add_span<vectors()>(tile, count, has_biases);
        });
      }
    }
    for (int64_t row = first_; row < end_; row += kTileQueries) finish(tile_at(row));
  }

 private:
  Tile tile_at(int64_t row) const {
    float* queries = tiles_ + (row - first_) / kTileQueries * sizes_.tile();
    float* sums = queries + sizes_.head * kTileQueries;
    float* most = sums + sizes_.value * kTileQueries;
    const int64_t count = std::min<int64_t>(kTileQueries, end_ - row);
    return {row, count, queries, sums, most, most + kTileQueries};
  }

  // Reads `columns` elements for each of the tile's queries, and gives each query a lane.
  void gather(const TensorView& tensor, HeadRows rows, const Tile& tile, int64_t columns,
              float* target) const {
    const int64_t lanes = round_up(tile.count, kLanes);
    for (int64_t row = 0; row < tile.count; ++row) {
      read_floats(tensor, rows[tile.first + row], columns, staging_ + row * columns);
    }
    std::fill(staging_ + tile.count * columns, staging_ + lanes * columns, 0.0F);
    copy_transposed(staging_, columns, target, kTileQueries, lanes, columns);
  }

  void start(const Tile& tile) const {
    std::fill_n(tile.queries, sizes_.tile(), 0.0F);
    std::fill_n(tile.most, kTileQueries, -INFINITY);
    gather(args_.query, head_.query, tile, sizes_.head, tile.queries);
    const auto scale = static_cast<float>(args_.scale);
    for (float* at = tile.queries; at < tile.sums; at += kLanes) {
      simd::store(at, simd::load(at) * scale);
    }
  }

  void copy_span(int64_t first_key, int64_t count) const {
    for (int64_t at = 0; at < count; ++at) {
      float* value = values_ + at * sizes_.pitch;
      read_floats(args_.key, head_.key[first_key + at], sizes_.head, keys_ + at * sizes_.pitch);
      read_floats(args_.value, head_.value[first_key + at], args_.value_size, value);
      std::fill(value + args_.value_size, value + sizes_.value, 0.0F);
    }
    std::fill(keys_ + count * sizes_.pitch, keys_ + round_up(count, kRows) * sizes_.pitch, 0.0F);
  }

  // Sets what is added to the scores of the span's first `count` keys, and of those that pad them
  // to whole kRows. Returns false if that is nothing.
  bool write_biases(const Tile& tile, int64_t first_key, int64_t count) const {
    const bool meets_diagonal = args_.causal && first_key + count - 1 > tile.first;
    if (!args_.mask && !meets_diagonal && count % kRows == 0) return false;
    if (args_.mask) {
      gather(*args_.mask, {head_.mask.first + first_key, head_.mask.pitch}, tile, count, biases_);
    } else {
      std::fill_n(biases_, count * kTileQueries, 0.0F);
    }
    std::fill(biases_ + count * kTileQueries, biases_ + round_up(count, kRows) * kTileQueries,
              -INFINITY);
    for (int64_t at = 0; meets_diagonal && at < count; ++at) {
      const int64_t earlier = std::max<int64_t>(first_key + at - tile.first, 0);
      std::fill_n(biases_ + at * kTileQueries, earlier, -INFINITY);
    }
    return true;
  }

  template <int Vectors>
  __attribute__((noinline)) void score(const Tile& tile, int64_t count, bool has_biases) const {
    for (int64_t key = 0; key < count; key += kRows) {
      F32 sums[kRows][Vectors] = {};
      multiply(keys_ + key * sizes_.pitch, sizes_.pitch, 1, tile.queries, sizes_.head, sums);
      float* scores = scores_ + key * kTileQueries;
      const float* biases = biases_ + key * kTileQueries;
      if (has_biases) {
        for_each_sum<Vectors>([&](int r, int v, int at) {
          // As masked_fill does, -infinity hides even a NaN.
          const F32 bias = simd::load(biases + at);
          sums[r][v] = bias == -INFINITY ? bias : sums[r][v] + bias;
        });
      }
      for_each_sum<Vectors>([&](int r, int v, int at) { simd::store(scores + at, sums[r][v]); });
      OPKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        F32 most = sums[0][v];
        OPKILN_UNROLL
        for (int r = 1; r < kRows; ++r) most = simd::max(sums[r][v], most);
        simd::store(tile.most + v * kLanes, simd::max(most, simd::load(tile.most + v * kLanes)));
      }
    }
  }

  template <int Vectors>
  __attribute__((noinline)) void mix(const Tile& tile, int64_t count, const F32* decays) const {
    for (int64_t d = 0; d < sizes_.value; d += kRows) {
      float* kept = tile.sums + d * kTileQueries;
      F32 sums[kRows][Vectors];
      for_each_sum<Vectors>(
          [&](int r, int v, int at) { sums[r][v] = simd::load(kept + at) * decays[v]; });
      multiply(values_ + d, 1, sizes_.pitch, scores_, count, sums);
      for_each_sum<Vectors>([&](int r, int v, int at) { simd::store(kept + at, sums[r][v]); });
    }
  }

  template <int Vectors>
  void add_span(const Tile& tile, int64_t count, bool has_biases) const {
    F32 decays[Vectors];
    F32 shifts[Vectors];
    F32 totals[Vectors] = {};
    for (int v = 0; v < Vectors; ++v) decays[v] = simd::load(tile.most + v * kLanes);
    score<Vectors>(tile, count, has_biases);
    for (int v = 0; v < Vectors; ++v) {
      shifts[v] = shift_for(simd::load(tile.most + v * kLanes));
      decays[v] = softmax_weight(decays[v], shifts[v]);
    }
    for (float *row = scores_, *end = row + count * kTileQueries; row < end; row += kTileQueries) {
      OPKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const F32 weights = softmax_weight(simd::load(row + v * kLanes), shifts[v]);
        simd::store(row + v * kLanes, weights);
        totals[v] += weights;
      }
    }
    for (int v = 0; v < Vectors; ++v) {
      float* total = tile.totals + v * kLanes;
      simd::store(total, simd::fma(simd::load(total), decays[v], totals[v]));
    }
    mix<Vectors>(tile, count, decays);
  }

  void finish(const Tile& tile) const {
    const int64_t size = args_.value_size;
    const F32 masked = simd::splat(args_.masked_result());
    for (int64_t lane = 0; lane < tile.count; lane += kLanes) {
      const F32 total = simd::load(tile.totals + lane);
      const F32 inverse = 1.0F / total;
      for (int64_t d = 0; d < size; ++d) {
        float* sum = tile.sums + d * kTileQueries + lane;
        simd::store(sum, total == 0.0F ? masked : simd::load(sum) * inverse);
      }
    }
    copy_transposed(tile.sums, kTileQueries, staging_, size, size, round_up(tile.count, kLanes));
    for (int64_t row = 0; row < tile.count; ++row) {
      write_floats(args_.y, head_.y[tile.first + row], size, staging_ + row * size);
    }
  }

  const SdpaArgs& args_;
  const Head head_;
  const Sizes sizes_;
  const int64_t first_;
  const int64_t end_;
  float* const keys_;     // The span's, as rows of floats.
  float* const values_;   // The same.
  float* const scores_;   // A tile with a row for each key of the span; then their weights.
  float* const biases_;   // The same.
  float* const staging_;  // A row for each query, on the way to or from a tile.
  float* const tiles_;
};

}  // namespace

Status sdpa(const SdpaArgs& args, Context& context) {
  if (args.y.numel() == 0) return Status::success();
  const int64_t queries = args.queries();
  if (queries <= kMostQueriesByRows) return sdpa_by_rows(args, context);
  const int64_t heads = args.batches() * args.heads;
  const int64_t block =
      cpu::tokens_per_task(queries, kMostTaskQueries, kTileQueries, heads, context.threads());
  const int64_t blocks = ceil_div(queries, block);
  const int64_t pitch =
      cpu::worker_pitch<float>(round_up(Sizes(args).workspace(block / kTileQueries), 16));
  float* workspaces = nullptr;
  OPKILN_TRY(context.scratch(workspaces, pitch * context.threads()));
  context.parallel_for(heads * blocks, [&](int64_t task, int worker) {
    // Under a causal mask the last queries take longest, so they go first.
    const int64_t first = (blocks - 1 - task % blocks) * block;
    Task(args, task / blocks, first, std::min(first + block, queries), workspaces + worker * pitch)
        .run();
  });
  return Status::success();
}

}  // namespace opkiln::ops::OPKILN_SIMD
