#include "text/session/sampler.h"

#include <algorithm>
#include <cstdlib>
#include <random>
#include <stdexcept>

#include "core/call.h"
#include "opkiln/executorch.h"
#include "ops/sample/sample_rows.h"
#include "text/session/model.h"

namespace opkiln::text {
namespace {

void check(const Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

// From the library and not from the program, since no program holds a call of it.
const core::Operator& sample_op() {
  static const core::Operator kOp = [] {
    std::vector<core::Operator> ops;
    check(core::compile_library(*opkiln_ops_opkiln(), ops, core::BackwardOps::kMayBeAbsent));
    for (const core::Operator& op : ops) {
      if (op.full_name == "opkiln::_sample") return op;
    }
    throw std::runtime_error("opkiln::_sample is missing; link all of opkiln::ops");
  }();
  return kOp;
}

// On one thread, since waking the pool would take longer than the op.
class SampleHost final : public core::Host {
 public:
  int64_t choice[2] = {};

 private:
  int threads() const override { return 1; }
  void run_workers(int /*workers*/, void* data, Work work) override { work(data, 0); }
  Status shrink_output(int /*index*/, const TensorView&) override { return Status::success(); }

  Status allocate_output(int /*index*/, TensorView& view) override {
    view.data = choice;
    return Status::success();
  }

  void* borrow(int64_t bytes) override {
    void* block = nullptr;
    if (posix_memalign(&block, kScratchAlignment, bytes) != 0) return nullptr;
    return blocks_.emplace_back(block, &std::free).get();
  }

  std::vector<std::unique_ptr<void, decltype(&std::free)>> blocks_;
};

TensorView vector_view(const void* data, DType dtype, size_t count) {
  TensorView view = {};
  view.data = const_cast<void*>(data);
  view.dtype = dtype;
  view.rank = 1;
  view.sizes[0] = static_cast<int64_t>(count);
  view.strides[0] = 1;
  return view;
}

// Returns the token, and moves `args.draws` on.
int64_t sample(ops::SampleArgs& args) {
  core::Frame frame(sample_op());
  *static_cast<ops::SampleArgs*>(frame.args()) = args;
  SampleHost host;
  check(core::call(sample_op(), frame, host, Isa::kReference));
  args.draws = host.choice[1];
  return host.choice[0];
}

}  // namespace

Sampler::Sampler(const GenerateOptions& options, Penalties own, Tokens prompt, Tokens stop_tokens)
    : penalties_(std::move(own)),
      history_(std::move(prompt)),
      stop_tokens_(std::move(stop_tokens)) {
  const bool filters = options.top_p || options.top_k || options.min_p;
  settings_.temperature = options.temperature.value_or(filters ? 1 : 0);
  settings_.top_p = options.top_p.value_or(1);
  settings_.top_k = options.top_k.value_or(0);
  settings_.min_p = options.min_p.value_or(0);
  settings_.seed = options.seed ? *options.seed : std::random_device()();
  settings_.repetition_penalty = options.repetition_penalty.value_or(penalties_.repetition);
  settings_.presence_penalty = options.presence_penalty.value_or(penalties_.presence);
  settings_.frequency_penalty = options.frequency_penalty.value_or(penalties_.frequency);
  settings_.no_repeat_ngram_size = penalties_.no_repeat_ngram_size;

  // The op's own checks, before the long work on the prompt.
  ops::SampleArgs trial = settings_;
  const float logit = 0;
  trial.logits = vector_view(&logit, DType::kFloat32, 1);
  sample(trial);
  settings_.prompt_length = static_cast<int64_t>(history_.size());
}

int64_t Sampler::pick(const float* logits, int64_t count) {
  const Tokens suppressed = suppressed_now();
  const auto list = [](const Tokens& tokens, bool is_used) {
    return is_used ? std::optional(vector_view(tokens.data(), DType::kInt64, tokens.size()))
                   : std::nullopt;
  };
  settings_.logits = vector_view(logits, DType::kFloat32, count);
  settings_.history = list(history_, penalizes(suppressed));
  settings_.suppressed = list(suppressed, !suppressed.empty());
  return history_.emplace_back(sample(settings_));
}

int64_t Sampler::pick_held(TextModel& model) {
  using ::executorch::aten::ScalarType;
  const Tokens suppressed = suppressed_now();
  Tokens tokens = penalizes(suppressed) ? history_ : Tokens();
  double row[ops::kColumns] = {};
  row[ops::kTemperature] = settings_.temperature;
  row[ops::kTopP] = settings_.top_p;
  row[ops::kMinP] = settings_.min_p;
  row[ops::kRepetitionPenalty] = settings_.repetition_penalty;
  row[ops::kPresencePenalty] = settings_.presence_penalty;
  row[ops::kFrequencyPenalty] = settings_.frequency_penalty;
  row[ops::kTopK] = static_cast<double>(std::min(settings_.top_k, model.vocabulary_size()));
  row[ops::kSeed] = static_cast<double>(settings_.seed);
  row[ops::kNoRepeatNgramSize] = static_cast<double>(settings_.no_repeat_ngram_size);
  row[ops::kPromptLength] = static_cast<double>(settings_.prompt_length);
  row[ops::kDraws] = static_cast<double>(settings_.draws);
  row[ops::kHistoryCount] = static_cast<double>(tokens.size());
  row[ops::kSuppressedCount] = static_cast<double>(suppressed.size());
  tokens.insert(tokens.end(), suppressed.begin(), suppressed.end());

  std::vector<executorch_runtime::Tensor> others = {{ScalarType::Double, {1, ops::kColumns}, row}};
  if (!tokens.empty()) {
    others.push_back({ScalarType::Long, {static_cast<int64_t>(tokens.size())}, tokens.data()});
  }
  const int64_t* choice = model.sample_held(others);
  if (choice[0] < 0)
    throw std::runtime_error("the model's logits hold NaN or infinity, or every token is banned");
  settings_.draws = choice[1];
  return history_.emplace_back(choice[0]);
}

bool Sampler::penalizes(const Tokens& suppressed) const {
  return settings_.repetition_penalty != 1 || settings_.presence_penalty != 0 ||
         settings_.frequency_penalty != 0 || settings_.no_repeat_ngram_size != 0 ||
         !suppressed.empty();
}

Tokens Sampler::suppressed_now() const {
  Tokens tokens = penalties_.suppress_tokens;
  const auto add = [&](const Tokens& more) {
    tokens.insert(tokens.end(), more.begin(), more.end());
  };
  const auto length = static_cast<int64_t>(history_.size());
  const int64_t made = length - settings_.prompt_length;
  if (made == 0) add(penalties_.begin_suppress_tokens);
  if (made < penalties_.min_new_tokens || length < penalties_.min_length) add(stop_tokens_);
  return tokens;
}

}  // namespace opkiln::text
