// Attention's products on AMX. Queries are the outputs of both, so two rows of softmax's weights
// pair up into the second one's operand, and only the values are transposed.
#include "kernels/cpu/amx_gemm.h"
#include "ops/sdpa/tiles.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using cpu::AmxStep;
using cpu::kAmxBlock;
using cpu::kAmxDepth;
using cpu::kAmxRows;
using simd::F32;
using simd::kLanes;

constexpr int kBlockVectors = kAmxBlock / kLanes;
constexpr int kSpanSteps = kSpanKeys / kAmxDepth;
constexpr int kStepFloats = sizeof(AmxStep) / sizeof(float);

BFloat16* row_of(AmxStep& step, int64_t row) {
  return reinterpret_cast<BFloat16*>(step.tiles[row / kAmxRows % 2].pairs[row % kAmxRows]);
}

// Rows `depth` and `depth + 1` of a block's operand, at one vector of queries.
OPKILN_ALWAYS_INLINE void store_pair(AmxStep* steps, int depth, int vector, F32 even, F32 odd) {
  const int lane = vector * kLanes;
  uint32_t* row = steps[depth / kAmxDepth].tiles[lane / kAmxRows].pairs[depth / 2 % kAmxRows];
  simd::store(row + lane % kAmxRows, cpu::OPKILN_SIMD::pair_of(even, odd));
}

class AmxProducts {
 public:
  static constexpr int kTileQueries = cpu::kAmxStrip;
  static constexpr int kRows = kAmxBlock;
  static constexpr int kDepth = kAmxDepth;

  static int64_t workspace_floats(const Sizes& sizes) {
    return (sizes.head / kAmxDepth + sizes.value / kAmxBlock + 1) * kSpanSteps * kStepFloats;
  }

  AmxProducts(float scale, const Sizes& sizes, float* workspace, const cpu::AmxKernel& kernel)
      : scale_(scale),
        sizes_(sizes),
        head_steps_(static_cast<int>(sizes.head / kAmxDepth)),
        kernel_(kernel),
        weights_(reinterpret_cast<AmxStep*>(workspace)),
        keys_(weights_ + kSpanSteps),
        values_(keys_ + head_steps_ * kSpanSteps) {
    kernel_.begin();
  }
  AmxProducts(const AmxProducts&) = delete;
  AmxProducts& operator=(const AmxProducts&) = delete;
  ~AmxProducts() { kernel_.end(); }

  // They stay unscaled, so that bfloat16 ones lose nothing.
  void take_queries(const Tile& tile, float* staging) const {
    std::copy(tile.queries, tile.sums, staging);
    const auto at = [&](int d, int lane) {
      return cpu::OPKILN_SIMD::without_payload(simd::load(staging + d * kTileQueries + lane));
    };
    for (int d = 0; d < sizes_.head; d += 2) {
      for (int lane = 0; lane < kTileQueries; lane += kLanes) {
        store_pair(queries_of(tile, lane), d, lane % kAmxBlock / kLanes, at(d, lane),
                   at(d + 1, lane));
      }
    }
  }

  void take_span(const Span& span, int64_t count) const {
    const int64_t keys = round_up(count, kAmxBlock);
    for (int64_t key = 0; key < keys; ++key) {
      for (int64_t d = 0; d < sizes_.head; d += kLanes) {
        AmxStep& step = keys_[key / kAmxBlock * head_steps_ + d / kAmxDepth];
        simd::store(row_of(step, key) + d % kAmxDepth,
                    simd::load(span.keys + key * sizes_.pitch + d));
      }
    }
    for (int64_t d = 0; d < sizes_.value; d += kAmxBlock) {
      for (int64_t key = 0; key < keys; key += kAmxDepth) {
        AmxStep& step = values_[d / kAmxBlock * kSpanSteps + key / kAmxDepth];
        cpu::OPKILN_SIMD::copy_transposed(span.values + key * sizes_.pitch + d, sizes_.pitch,
                                          row_of(step, 0), kAmxDepth, kAmxDepth, kAmxBlock);
      }
    }
  }

  void add_span(const Tile& tile, const Span& span, int64_t count, bool has_biases) const {
    const auto steps = static_cast<int>(ceil_div(count, kAmxBlock));
    for (int lane = 0; lane < tile.count; lane += kAmxBlock) {
      float* scores = span.scores + lane;
      for (int block = 0; block < steps; ++block) {
        multiply(keys_ + block * head_steps_, queries_of(tile, lane), head_steps_, false,
                 scores + block * kAmxBlock * kTileQueries);
      }
      weigh(tile, lane, scores, has_biases ? span.biases + lane : nullptr, steps * kAmxBlock);
      for (int64_t d = 0; d < sizes_.value; d += kAmxBlock) {
        multiply(values_ + d / kAmxBlock * kSpanSteps, weights_, steps, true,
                 tile.sums + d * kTileQueries + lane);
      }
    }
  }

 private:
  AmxStep* queries_of(const Tile& tile, int lane) const {
    return reinterpret_cast<AmxStep*>(tile.queries) + lane / kAmxBlock * head_steps_;
  }

  void multiply(const AmxStep* rows, const AmxStep* lanes, int steps, bool adds,
                float* sums) const {
    kernel_.multiply({rows, lanes, steps, false, adds, sums, 0, 0});
  }

  // Makes weights of the scores of the block of queries at `lane`, and decays its sums to match.
  void weigh(const Tile& tile, int lane, float* scores, const float* biases, int keys) const {
    const F32 scale = simd::splat(scale_);
    for (int v = 0; v < kBlockVectors && lane + v * kLanes < tile.count; ++v) {
      const int64_t own = lane + v * kLanes;
      const auto place = [v](int key) { return key * kTileQueries + v * kLanes; };
      const F32 earlier = simd::load(tile.most + own);
      F32 peaks[4] = {earlier, earlier, earlier, earlier};
      for (int key = 0; key < keys; key += 4) {
        OPKILN_UNROLL
        for (int i = 0; i < 4; ++i) {
          F32 score = simd::load(scores + place(key + i)) * scale;
          if (biases != nullptr) score = biased(score, simd::load(biases + place(key + i)));
          simd::store(scores + place(key + i), score);
          peaks[i] = simd::max(score, peaks[i]);
        }
      }
      const F32 most = simd::max(simd::max(peaks[0], peaks[1]), simd::max(peaks[2], peaks[3]));
      simd::store(tile.most + own, most);
      const F32 shift = shift_for(most);
      const F32 decay = softmax_weight(earlier, shift);
      F32 total = simd::load(tile.totals + own) * decay;
      for (int key = 0; key < keys; key += 2) {
        const F32 even = softmax_weight(simd::load(scores + place(key)), shift);
        const F32 odd = softmax_weight(simd::load(scores + place(key + 1)), shift);
        store_pair(weights_, key, v, even, odd);
        total += even + odd;  // It keeps any NaN that the rounding loses.
      }
      simd::store(tile.totals + own, total);
      for (float* sum = tile.sums + own; sum < tile.most; sum += kTileQueries) {
        simd::store(sum, simd::load(sum) * decay);
      }
    }
  }

  const float scale_;
  const Sizes sizes_;
  const int head_steps_;
  const cpu::AmxKernel& kernel_;
  AmxStep* const weights_;  // Softmax's, of one block of queries.
  AmxStep* const keys_;     // The span's, by blocks of keys.
  AmxStep* const values_;   // By blocks of features.
};

}  // namespace

Status sdpa_amx(const SdpaArgs& args, Context& context, const cpu::AmxKernel& kernel) {
  return sdpa_by_tiles<AmxProducts>(args, context, kernel);
}

}  // namespace opkiln::ops::OPKILN_SIMD
