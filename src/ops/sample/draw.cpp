// Picks a token from scores. It uses the 16-byte vectors that every processor has, and not simd.h,
// so that every sum has one order.
#include "ops/sample/draw.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <iterator>
#include <random>

#include "ops/sample/sample.h"

namespace opkiln::ops {
namespace {

using namespace draw;

using Floats = float __attribute__((vector_size(16)));
using Flags = int32_t __attribute__((vector_size(16)));
using Bits = uint32_t __attribute__((vector_size(16)));

int64_t blocks_of(int64_t count) { return (count + kBlock - 1) / kBlock; }

Floats load(const float* from) {
  Floats values;
  std::memcpy(&values, from, sizeof(values));
  return values;
}

Floats kept_if(Flags keeps, Floats values) {
  return bit_cast<Floats>(bit_cast<Flags>(values) & keeps);
}

float sum_of(Floats values) { return (values[0] + values[1]) + (values[2] + values[3]); }

// Whether a block has a score above `bound`, or NaN.
bool stands_out(const float* block, float bound) {
  Flags is_within = ~Flags{};
  for (int64_t at = 0; at < kBlock; at += kLanes) is_within &= load(block + at) <= bound;
  return (is_within[0] & is_within[1] & is_within[2] & is_within[3]) == 0;
}

int64_t find_highest(const float* scores, int64_t count) {
  int64_t best = 0;
  for (int64_t start = 0; start < count; start += kBlock) {
    const int64_t end = std::min(count, start + kBlock);
    if (end < count && !stands_out(scores + start, scores[best])) continue;
    for (int64_t at = start; at < end; ++at) {
      if (std::isnan(scores[at])) return -1;
      if (scores[at] > scores[best]) best = at;
    }
  }
  return std::isfinite(scores[best]) ? best : -1;
}

// The k-th highest score. A heap of the best so far turns most blocks away whole.
float find_top_k_floor(const float* scores, int64_t count, int64_t k, float* heap) {
  if (k == 0 || k >= count) return -INFINITY;
  std::copy_n(scores, k, heap);
  std::make_heap(heap, heap + k, std::greater<>());
  for (int64_t start = k; start < count; start += kBlock) {
    const int64_t end = std::min(count, start + kBlock);
    if (end < count && !stands_out(scores + start, heap[0])) continue;
    for (int64_t token = start; token < end; ++token) {
      if (scores[token] <= heap[0]) continue;
      std::pop_heap(heap, heap + k, std::greater<>());
      heap[k - 1] = scores[token];
      std::push_heap(heap, heap + k, std::greater<>());
    }
  }
  return heap[0];
}

// `x` is at most 0.
Floats power_of_two(Floats x) {
  constexpr Exp2Series kSeries;
  const Flags counts = x > kLeastExponent;
  const Floats bounded = kept_if(counts, x);
  const Floats rounded = bounded + kRounder;
  const Floats rest = bounded - (rounded - kRounder);
  Floats series = Floats{} + kSeries.terms[0];
  for (size_t at = 1; at < std::size(kSeries.terms); ++at) {
    series = series * rest + kSeries.terms[at];
  }
  return kept_if(counts, series * bit_cast<Floats>(bit_cast<Bits>(rounded) << 23));
}

// A seed's numbers in [0, 1), from its `drawn`-th on.
class Uniforms {
 public:
  Uniforms(int64_t seed, int64_t drawn) : engine_(static_cast<uint32_t>(seed)), drawn_(drawn) {
    engine_.discard(2 * drawn);
  }

  double next() {
    ++drawn_;
    const uint64_t first = engine_();
    return uniform_of(first, engine_());
  }

  int64_t drawn() const { return drawn_; }

 private:
  std::mt19937 engine_;
  int64_t drawn_;
};

// The tokens whose weights are above a bound. A weight is a probability over the likeliest one's.
class Candidates {
 public:
  // All whose scores reach `floor`.
  Candidates(const float* scores, int64_t count, float highest, float floor, double temperature,
             const SampleScratch& scratch)
      : weights_(scratch.weights), masses_(scratch.block_masses), blocks_(blocks_of(count)) {
    const float scale = exponent_scale(temperature);
    float last[kBlock];
    std::fill_n(last, kBlock, -INFINITY);
    std::copy(scores + (blocks_ - 1) * kBlock, scores + count, last);
    for (int64_t block = 0; block < blocks_; ++block) {
      const float* from = block + 1 < blocks_ ? scores + block * kBlock : last;
      Floats sum = {};
      for (int64_t at = 0; at < kBlock; at += kLanes) {
        const Floats score = load(from + at);
        const Floats weight = kept_if(score >= floor, power_of_two((score - highest) * scale));
        std::memcpy(weights_ + block * kBlock + at, &weight, sizeof(weight));
        sum += weight;
      }
      masses_[block] = sum_of(sum);
    }
    add_masses();
  }

  double mass() const { return mass_; }
  float weight(int64_t token) const { return weights_[token]; }

  void keep_above(float bound) {
    bound_ = bound;
    for (int64_t block = 0; block < blocks_; ++block) {
      Floats sum = {};
      for (int64_t at = 0; at < kBlock && masses_[block] > bound; at += kLanes) {
        const Floats weight = load(weights_ + block * kBlock + at);
        sum += kept_if(weight > bound, weight);
      }
      masses_[block] = sum_of(sum);
    }
    add_masses();
  }

  int64_t pick(double uniform) const {
    double target = uniform * mass_;
    const int64_t span =
        locate(target, 0, spans(), [&](int64_t at) { return mass_of_span(masses_, at, blocks_); });
    const int64_t block = locate(target, span * kSpan, end_of_span(span, blocks_),
                                 [&](int64_t at) { return masses_[at]; });
    return locate(target, block * kBlock, (block + 1) * kBlock,
                  [&](int64_t at) { return weights_[at] > bound_ ? weights_[at] : 0; });
  }

 private:
  int64_t spans() const { return ceil_div(blocks_, kSpan); }

  void add_masses() {
    mass_ = 0;
    for (int64_t span = 0; span < spans(); ++span) mass_ += mass_of_span(masses_, span, blocks_);
  }

  float* weights_;
  float* masses_;
  int64_t blocks_;
  float bound_ = 0;
  double mass_ = 0;
};

// A draw stands if likelier tokens hold less than `limit`; if not, those are drawn from. This gives
// the nucleus's own distribution without a sort.
int64_t draw_from_nucleus(Candidates& candidates, double limit, Uniforms& uniforms) {
  for (;;) {
    const int64_t token = candidates.pick(uniforms.next());
    if (candidates.mass() <= limit) return token;
    candidates.keep_above(candidates.weight(token));
    if (candidates.mass() < limit) return token;
  }
}

}  // namespace

Status SampleScratch::borrow(Context& context, int64_t count, bool penalizes, bool draws) {
  if (penalizes) {
    OPKILN_TRY(context.scratch(penalized, count));
    OPKILN_TRY(context.scratch(is_counted, count));
  }
  if (draws) {
    OPKILN_TRY(context.scratch(weights, blocks_of(count) * kBlock));
    OPKILN_TRY(context.scratch(block_masses, blocks_of(count)));
  }
  return Status::success();
}

void pick_token(const SampleArgs& args, const SampleScratch& scratch) {
  const int64_t count = args.logits.size(0);
  int64_t& token = args.choice.as<int64_t>()[0];
  int64_t& draws = args.choice.as<int64_t>()[1];
  const float* scores = penalize(args, scratch);
  token = find_highest(scores, count);
  draws = args.draws;
  if (token < 0 || args.temperature == 0) return;

  const float floor = find_top_k_floor(scores, count, args.top_k, scratch.weights);
  Candidates candidates(scores, count, scores[token], floor, args.temperature, scratch);
  const double limit = args.top_p * candidates.mass();  // Before min_p, as in transformers.
  if (args.min_p > 0) candidates.keep_above(std::nextafter(static_cast<float>(args.min_p), 0.0F));
  Uniforms uniforms(args.seed, args.draws);
  token = draw_from_nucleus(candidates, limit, uniforms);
  draws = uniforms.drawn();
}

}  // namespace opkiln::ops
