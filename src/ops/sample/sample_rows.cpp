// _sample for each sequence of a batch, on all threads.
#include "ops/sample/sample_rows.h"

#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <new>

#include "ops/sample/sample.h"

namespace opkiln::ops {
namespace {

template <class T>
TensorView part_of(const TensorView& tensor, int64_t first, int64_t count) {
  TensorView view = tensor;
  view.data = tensor.as<T>() + first;
  view.rank = 1;
  view.sizes[0] = count;
  view.strides[0] = 1;
  return view;
}

// `used` counts the tokens of the rows so far.
Status read_row(const SampleRowsArgs& args, int64_t row, int64_t& used, SampleArgs& one) {
  const double* settings = args.settings.as<double>() + row * kColumns;
  for (int column = kTopK; column < kColumns; ++column) {
    const double value = settings[column];
    const double most = column == kDraws ? kMaxDraws : UINT32_MAX;
    OPKILN_REQUIRE(value >= 0 && value <= most && value == std::floor(value),
                   "settings[%" PRId64 ", %d] must be a whole number from 0 to %.0f, got %g", row,
                   column, most, value);
  }
  const auto whole = [&](Column column) { return static_cast<int64_t>(settings[column]); };
  const auto take = [&](int64_t count) -> std::optional<TensorView> {
    if (count == 0 || !args.tokens) return std::nullopt;
    used += count;
    return part_of<int64_t>(*args.tokens, used - count, count);
  };
  OPKILN_REQUIRE(used + whole(kHistoryCount) + whole(kSuppressedCount) <=
                     (args.tokens ? args.tokens->size(0) : 0),
                 "tokens has fewer values than settings counts");
  const int64_t vocabulary = args.logits.size(1);
  one.logits = part_of<float>(args.logits, row * vocabulary, vocabulary);
  one.temperature = settings[kTemperature];
  one.top_p = settings[kTopP];
  one.min_p = settings[kMinP];
  one.repetition_penalty = settings[kRepetitionPenalty];
  one.presence_penalty = settings[kPresencePenalty];
  one.frequency_penalty = settings[kFrequencyPenalty];
  one.top_k = whole(kTopK);
  one.seed = whole(kSeed);
  one.no_repeat_ngram_size = whole(kNoRepeatNgramSize);
  one.prompt_length = whole(kPromptLength);
  one.draws = whole(kDraws);
  one.history = take(whole(kHistoryCount));
  one.suppressed = take(whole(kSuppressedCount));
  one.choice = part_of<int64_t>(args.choices, 2 * row, 2);
  OPKILN_TRY(check_settings(one));
  return check_history(one);
}

Status sample_rows(const SampleRowsArgs& args, Context& context) {
  const int64_t count = args.logits.size(0);
  SampleArgs* rows = nullptr;
  OPKILN_TRY(context.scratch(rows, count));
  int64_t used = 0;
  bool draws = false;
  for (int64_t row = 0; row < count; ++row) {
    OPKILN_TRY(read_row(args, row, used, *new (rows + row) SampleArgs));
    draws |= rows[row].temperature > 0;
  }
  const int64_t workers = std::min<int64_t>(count, context.threads());
  SampleScratch* scratch = nullptr;
  OPKILN_TRY(context.scratch(scratch, workers));
  for (int worker = 0; worker < workers; ++worker) {
    SampleScratch& own = *new (scratch + worker) SampleScratch;
    OPKILN_TRY(own.borrow(context, args.logits.size(1), used > 0, draws));
  }
  context.parallel_for(count,
                       [&](int64_t row, int worker) { pick_token(rows[row], scratch[worker]); });
  return Status::success();
}

Status fill_tokens(const FillTokensArgs& args, Context& /*context*/) {
  for (int64_t at = 0; at < args.tokens.size(0); ++at) {
    int64_t& token = args.tokens.as<int64_t>()[at];
    token = filled_in(token, args.choices.as<int64_t>(), args.choices.size(0));
  }
  return Status::success();
}

}  // namespace

OPKILN_OP(_sample_rows, SampleRowsArgs) {
  using Args = SampleRowsArgs;
  op.doc("Picks the token that _sample would for each row, with that row's own settings.");
  op.input(&Args::logits, "logits", "[B, V]", DType::kFloat32, "The model's scores.").constant();
  op.input(&Args::settings, "settings", "[B, 13]", DType::kFloat64,
           "temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty, "
           "top_k, seed, no_repeat_ngram_size, prompt_length, draws, and the lengths of history "
           "and of suppressed.")
      .constant();
  op.input(&Args::tokens, "tokens", "[N]", DType::kInt64,
           "Each row's history and then its suppressed tokens, end to end.")
      .defaults_to("None");
  op.output(&Args::choices, "choices", "[B, 2]", DType::kInt64,
            "The token and the next call's draws. The token is -1 where _sample refuses the "
            "logits, and on a GPU also where it refuses the settings.");
  op.kernel(Device::kCpu, sample_rows);
}

OPKILN_OP(_fill_tokens, FillTokensArgs) {
  using Args = FillTokensArgs;
  op.doc("Gives a step the tokens that were picked for it, so that the host need not read them.");
  op.mutated(&Args::tokens, "tokens", "[T]", DType::kInt64,
             "Each -1 - row becomes that row's token, or 0 if it has none. The others stay.");
  op.input(&Args::choices, "choices", "[B, 2]", DType::kInt64, "From _sample_rows.");
  op.kernel(Device::kCpu, fill_tokens);
}

}  // namespace opkiln::ops
