// The one sampler. Python and C++ both call it, and it has one kernel, so a seed draws the same
// tokens from the same logits in every language and at every thread count.
#include "ops/sample/sample.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <random>

namespace opkiln::ops {
namespace {

// Far more than the longest context takes, and quick to skip.
constexpr int64_t kMaxDraws = int64_t{1} << 26;

// A plain search would be a few percent of a small model's step, as no compiler vectorizes it.
Status find_highest(const float* scores, int64_t count, int64_t& best) {
  using Floats = float __attribute__((vector_size(16)));
  using Flags = int32_t __attribute__((vector_size(16)));
  constexpr int64_t kLanes = 4;
  constexpr int64_t kBlock = 64;

  best = 0;
  bool has_nan = false;
  for (int64_t start = 0; start < count; start += kBlock) {
    const int64_t end = std::min(count, start + kBlock);
    const float highest = scores[best];
    Flags stands_out = {};
    for (int64_t at = start; at + kLanes <= end; at += kLanes) {
      Floats values;
      std::memcpy(&values, scores + at, sizeof(values));
      stands_out |= ~(values <= highest);
    }
    if (end < count && (stands_out[0] | stands_out[1] | stands_out[2] | stands_out[3]) == 0) {
      continue;
    }
    for (int64_t at = start; at < end; ++at) {
      has_nan |= std::isnan(scores[at]);
      if (scores[at] > scores[best]) best = at;
    }
  }
  OPKILN_REQUIRE(!has_nan && std::isfinite(scores[best]),
                 "the model's logits hold NaN or infinity, or every token is banned");
  return Status::success();
}

// The k-th highest score. A heap of the best so far turns most scores away at one comparison.
Status find_top_k_floor(const float* scores, int64_t count, int64_t k, Context& context,
                        float& floor) {
  floor = -INFINITY;
  if (k == 0 || k >= count) return Status::success();
  float* heap = nullptr;
  OPKILN_TRY(context.scratch(heap, k));
  std::copy_n(scores, k, heap);
  std::make_heap(heap, heap + k, std::greater<>());
  for (int64_t token = k; token < count; ++token) {
    if (scores[token] <= heap[0]) continue;
    std::pop_heap(heap, heap + k, std::greater<>());
    heap[k - 1] = scores[token];
    std::push_heap(heap, heap + k, std::greater<>());
  }
  floor = heap[0];
  return Status::success();
}

// A seed's numbers in [0, 1), from its `drawn`-th on.
class Uniforms {
 public:
  Uniforms(int64_t seed, int64_t drawn) : engine_(static_cast<uint32_t>(seed)), drawn_(drawn) {
    engine_.discard(2 * drawn);
  }

  // 53 bits, taken by hand: the standard's distributions differ from library to library.
  double next() {
    ++drawn_;
    const uint64_t high = engine_() >> 5;
    const uint64_t low = engine_() >> 6;
    return std::ldexp(static_cast<double>(high << 26 | low), -53);
  }

  int64_t drawn() const { return drawn_; }

 private:
  std::mt19937 engine_;
  int64_t drawn_;
};

struct Candidate {
  float weight;  // Its probability over the likeliest token's.
  int32_t token;
};

struct Candidates {
  Candidate* items = nullptr;
  int64_t count = 0;
  double mass = 0;

  void add(Candidate candidate) {
    items[count++] = candidate;
    mass += candidate.weight;
  }

  Candidate draw(double uniform) const {
    double target = uniform * mass;
    int64_t index = 0;
    while (index + 1 < count && (target -= items[index].weight) >= 0) ++index;
    return items[index];
  }

  Candidates likelier_than(float weight) const {
    Candidates kept{items};
    for (int64_t index = 0; index < count; ++index) {
      if (items[index].weight > weight) kept.add(items[index]);
    }
    return kept;
  }
};

// A draw stands if likelier tokens hold less than `limit`; if not, those are drawn from. This gives
// the nucleus's own distribution without a sort.
int32_t draw_from_nucleus(Candidates candidates, double limit, Uniforms& uniforms) {
  for (;;) {
    const Candidate drawn = candidates.draw(uniforms.next());
    if (candidates.mass <= limit) return drawn.token;
    candidates = candidates.likelier_than(drawn.weight);
    if (candidates.mass < limit) return drawn.token;
  }
}

Status check_sample(const SampleArgs& args, Context& /*context*/) {
  OPKILN_REQUIRE(args.logits.size(0) > 0 && args.logits.size(0) <= INT32_MAX,
                 "logits must have from 1 to 2^31 - 1 values");
  OPKILN_REQUIRE(args.temperature >= 0 && std::isfinite(args.temperature),
                 "temperature must be 0 or more, got %g", args.temperature);
  OPKILN_REQUIRE(args.top_p > 0 && args.top_p <= 1, "top_p must be above 0 and at most 1, got %g",
                 args.top_p);
  OPKILN_REQUIRE(args.min_p >= 0 && args.min_p <= 1, "min_p must be from 0 to 1, got %g",
                 args.min_p);
  OPKILN_REQUIRE(args.repetition_penalty > 0 && std::isfinite(args.repetition_penalty),
                 "repetition_penalty must be above 0, got %g", args.repetition_penalty);
  OPKILN_REQUIRE(std::isfinite(args.presence_penalty), "presence_penalty must be finite, got %g",
                 args.presence_penalty);
  OPKILN_REQUIRE(std::isfinite(args.frequency_penalty), "frequency_penalty must be finite, got %g",
                 args.frequency_penalty);
  return Status::success();
}

Status sample(const SampleArgs& args, Context& context) {
  const int64_t count = args.logits.size(0);
  int64_t& token = args.choice.as<int64_t>()[0];
  int64_t& draws = args.choice.as<int64_t>()[1];
  const float* scores = nullptr;
  OPKILN_TRY(penalize(args, context, scores));
  OPKILN_TRY(find_highest(scores, count, token));
  draws = args.draws;
  if (args.temperature == 0) return Status::success();

  float floor = 0;
  OPKILN_TRY(find_top_k_floor(scores, count, args.top_k, context, floor));
  Candidates candidates;
  OPKILN_TRY(context.scratch(candidates.items, count));
  const float highest = scores[token];
  const auto scale = static_cast<float>(std::min(1 / args.temperature, 1e30));
  double mass = 0;  // Before min_p, as transformers counts it for top_p.
  for (int32_t index = 0; index < count; ++index) {
    if (scores[index] < floor) continue;
    const float weight = std::exp((scores[index] - highest) * scale);
    if (!(weight > 0)) continue;
    mass += weight;
    if (weight >= args.min_p) candidates.add({weight, index});
  }
  Uniforms uniforms(args.seed, args.draws);
  token = draw_from_nucleus(candidates, args.top_p * mass, uniforms);
  draws = uniforms.drawn();
  return Status::success();
}

}  // namespace

OPKILN_OP(_sample, SampleArgs) {
  using Args = SampleArgs;
  op.doc("Picks the next token: penalties, then temperature, top-k, top-p and min-p.");
  op.input(&Args::logits, "logits", "[V]", DType::kFloat32, "The model's scores.").constant();
  op.scalar(&Args::temperature, "temperature", "Divides the scores. 0 picks the highest.")
      .defaults_to("0.0");
  op.scalar(&Args::top_p, "top_p", "Keeps the likeliest tokens that hold this share.")
      .defaults_to("1.0");
  op.scalar(&Args::top_k, "top_k", "Keeps this many of the likeliest tokens, and ties. 0 is all.")
      .range(0, INT64_MAX)
      .defaults_to("0");
  op.scalar(&Args::min_p, "min_p", "Keeps the tokens with this share of the best one's chance.")
      .defaults_to("0.0");
  op.scalar(&Args::seed, "seed", "Of the random numbers.").range(0, UINT32_MAX).defaults_to("0");
  op.scalar(&Args::draws, "draws", "How many of them earlier calls have used.")
      .range(0, kMaxDraws)
      .defaults_to("0");
  op.input(&Args::history, "history", "[H]", DType::kInt64,
           "The prompt and the answer so far. Without it there are no penalties.")
      .defaults_to("None");
  op.scalar(&Args::prompt_length, "prompt_length", "How much of the history is the prompt.")
      .range(0, INT64_MAX)
      .defaults_to("0");
  op.scalar(&Args::repetition_penalty, "repetition_penalty",
            "Divides a positive score, or multiplies a negative one, of each token in the history.")
      .defaults_to("1.0");
  op.scalar(&Args::presence_penalty, "presence_penalty", "Taken from each token in the answer.")
      .defaults_to("0.0");
  op.scalar(&Args::frequency_penalty, "frequency_penalty", "The same, for each time it is there.")
      .defaults_to("0.0");
  op.scalar(&Args::no_repeat_ngram_size, "no_repeat_ngram_size",
            "No run of this many tokens comes twice. 0 allows any.")
      .range(0, INT32_MAX)
      .defaults_to("0");
  op.input(&Args::suppressed, "suppressed", "[S]", DType::kInt64, "Tokens that are never picked.")
      .defaults_to("None");
  op.output(&Args::choice, "choice", "[2]", DType::kInt64, "The token, and the next call's draws.");
  op.check(check_sample);
  op.kernel(Device::kCpu, sample);
}

}  // namespace opkiln::ops
