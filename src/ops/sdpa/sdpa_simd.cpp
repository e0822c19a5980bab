// Both products broadcast keys and values from plain rows, which need no transposing.
#include "ops/sdpa/tiles.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using simd::F32;
using simd::kLanes;

constexpr int kMostQueriesByRows = kLanes / 4 + 1;
// With fewer, turning keys and values into tiles takes longer than AMX saves.
constexpr int kLeastAmxQueries = 32;

class FloatProducts {
 public:
  // A product keeps kRows x kVectors sums in registers. The rows are keys, or features of values.
  static constexpr int kVectors = 3;
  static constexpr int kRows = simd::kRegisters / 4;
  static constexpr int kTileQueries = kVectors * kLanes;
  static constexpr int kDepth = 1;

  static int64_t workspace_floats(const Sizes& /*sizes*/) { return 0; }

  FloatProducts(float scale, const Sizes& sizes, float* /*workspace*/)
      : scale_(scale), sizes_(sizes) {}

  void take_queries(const Tile& tile, float* /*staging*/) const {
    for (float* at = tile.queries; at < tile.sums; at += kLanes) {
      simd::store(at, simd::load(at) * scale_);
    }
  }

  void take_span(const Span& /*span*/, int64_t /*count*/) const {}

  void add_span(const Tile& tile, const Span& span, int64_t count, bool has_biases) const {
    cpu::visit_count<kVectors>(ceil_div(tile.count, kLanes), [&](auto vectors) {
      add<vectors()>(tile, span, count, has_biases);
    });
  }

 private:
  // sums[r] += the sum over i < depth of scalars[r * row_pitch + i * step] * row i of `tile`.
  template <int Vectors>
  OPKILN_ALWAYS_INLINE static void multiply(const float* scalars, int64_t row_pitch, int64_t step,
                                            const float* tile, int64_t depth,
                                            F32 (&sums)[kRows][Vectors]) {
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
  OPKILN_ALWAYS_INLINE static void for_each_sum(const Body& body) {
    OPKILN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      OPKILN_UNROLL
      for (int v = 0; v < Vectors; ++v) body(r, v, r * kTileQueries + v * kLanes);
    }
  }

  template <int Vectors>
  __attribute__((noinline)) void score(const Tile& tile, const Span& span, int64_t count,
                                       bool has_biases) const {
    for (int64_t key = 0; key < count; key += kRows) {
      F32 sums[kRows][Vectors] = {};
      multiply(span.keys + key * sizes_.pitch, sizes_.pitch, 1, tile.queries, sizes_.head, sums);
      float* scores = span.scores + key * kTileQueries;
      const float* biases = span.biases + key * kTileQueries;
      if (has_biases) {
        for_each_sum<Vectors>([&](int r, int v, int at) {
          sums[r][v] = biased(sums[r][v], simd::load(biases + at));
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
  __attribute__((noinline)) void mix(const Tile& tile, const Span& span, int64_t count,
                                     const F32* decays) const {
    for (int64_t d = 0; d < sizes_.value; d += kRows) {
      float* kept = tile.sums + d * kTileQueries;
      F32 sums[kRows][Vectors];
      for_each_sum<Vectors>(
          [&](int r, int v, int at) { sums[r][v] = simd::load(kept + at) * decays[v]; });
      multiply(span.values + d, 1, sizes_.pitch, span.scores, count, sums);
      for_each_sum<Vectors>([&](int r, int v, int at) { simd::store(kept + at, sums[r][v]); });
    }
  }

  template <int Vectors>
  void add(const Tile& tile, const Span& span, int64_t count, bool has_biases) const {
    F32 decays[Vectors];
    F32 shifts[Vectors];
    F32 totals[Vectors] = {};
    for (int v = 0; v < Vectors; ++v) decays[v] = simd::load(tile.most + v * kLanes);
    score<Vectors>(tile, span, count, has_biases);
    for (int v = 0; v < Vectors; ++v) {
      shifts[v] = shift_for(simd::load(tile.most + v * kLanes));
      decays[v] = softmax_weight(decays[v], shifts[v]);
    }
    for (float *row = span.scores, *end = row + count * kTileQueries; row < end;
         row += kTileQueries) {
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
    mix<Vectors>(tile, span, count, decays);
  }

  const float scale_;
  const Sizes sizes_;
};

}  // namespace

Status sdpa(const SdpaArgs& args, Context& context) {
  if (args.y.numel() == 0) return Status::success();
  if (args.queries() <= kMostQueriesByRows) return sdpa_by_rows(args, context);
  if (args.may_round && context.isa() == Isa::kAmx && args.queries() >= kLeastAmxQueries) {
    return sdpa_amx(args, context, cpu::amx_kernel());
  }
  return sdpa_by_tiles<FloatProducts>(args, context);
}

}  // namespace opkiln::ops::OPKILN_SIMD
