// The one sampler. Python and C++ both call it, and it has one kernel, so a seed draws the same
// tokens from the same logits in every language and at every thread count.
#include "ops/sample/sample.h"

#include <cmath>

namespace opkiln::ops {
namespace {

Status check_sample(const SampleArgs& args, Context& /*context*/) { return check_settings(args); }

Status sample(const SampleArgs& args, Context& context) {
  OPKILN_TRY(check_history(args));
  SampleScratch scratch;
  OPKILN_TRY(
      scratch.borrow(context, args.logits.size(0), has_penalties(args), args.temperature > 0));
  pick_token(args, scratch);
  OPKILN_REQUIRE(args.choice.as<int64_t>()[0] >= 0,
                 "the model's logits hold NaN or infinity, or every token is banned");
  return Status::success();
}

}  // namespace

Status check_settings(const SampleArgs& args) {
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
