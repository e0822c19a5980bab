#include "opkiln/text_c.h"

#include <cmath>
#include <stdexcept>

#include "opkiln/text.h"
#include "text/session/errors.h"

struct opkiln_model {  // NOLINT(readability-identifier-naming)
  opkiln::LanguageModel model;
  opkiln::Generation last;
};

namespace opkiln {
namespace {

void require(bool holds, const char* fault) {
  if (!holds) throw std::invalid_argument(fault);
}

// `step` returns a Status, or throws.
template <class Step>
const char* error_of(Step step) {
  thread_local Status failure = Status::success();
  Status returned = Status::success();
  const Status thrown = text::as_status([&] { returned = step(); });
  if (thrown.ok() && returned.ok()) return nullptr;
  failure = thrown.ok() ? returned : thrown;
  return failure.message();
}

GenerateOptions convert(const opkiln_options& given) {
  const auto real = [](double value) {
    return std::isnan(value) ? std::nullopt : std::optional(value);
  };
  GenerateOptions options;
  options.max_new_tokens = given.max_new_tokens;
  options.temperature = real(given.temperature);
  options.top_p = real(given.top_p);
  if (given.top_k != -1) options.top_k = given.top_k;
  options.min_p = real(given.min_p);
  options.repetition_penalty = real(given.repetition_penalty);
  options.presence_penalty = real(given.presence_penalty);
  options.frequency_penalty = real(given.frequency_penalty);
  require(given.seed >= -1 && given.seed <= UINT32_MAX, "seed must be from 0 to 4294967295, or -1");
  if (given.seed != -1) options.seed = static_cast<uint32_t>(given.seed);
  for (size_t index = 0; index < given.stop_count; ++index) {
    require(given.stop != nullptr && given.stop[index] != nullptr, "a stop string is NULL");
    options.stop.emplace_back(given.stop[index]);
  }
  options.ignore_stop = given.ignore_stop;
  return options;
}

opkiln_generation view_of(const Generation& done) {
  opkiln_generation view = {};
  view.text = done.text.c_str();
  view.text_length = done.text.size();
  view.tokens = done.tokens.data();
  view.token_count = done.tokens.size();
  view.prompt = done.prompt.data();
  view.prompt_count = done.prompt.size();
  view.cached_tokens = done.cached_tokens;
  view.stop_reason = name_of(done.stop_reason);
  view.prefill_seconds = done.prefill_seconds;
  view.decode_seconds = done.decode_seconds;
  view.decode_steps = done.decode_steps;
  return view;
}

// `method` is the one of LanguageModel that takes what `make_prompt` returns.
template <class Method, class MakePrompt>
const char* answer(opkiln_model* model, Method method, MakePrompt make_prompt,
                   const opkiln_options* options, opkiln_generation* result) {
  return error_of([&] {
    require(model != nullptr, "model is NULL");
    const opkiln_options given = options != nullptr ? *options : opkiln_default_options();
    const TextCallback on_text = [&](std::string_view piece) {
      return given.on_text == nullptr ||
             given.on_text(std::string(piece).c_str(), piece.size(), given.user_data);
    };
    OPKILN_TRY((model->model.*method)(make_prompt(), convert(given), model->last, on_text));
    if (result != nullptr) *result = view_of(model->last);
    return Status::success();
  });
}

}  // namespace
}  // namespace opkiln

using opkiln::answer;
using opkiln::error_of;
using opkiln::LanguageModel;
using opkiln::require;

opkiln_options opkiln_default_options() {
  opkiln_options options = {};
  options.max_new_tokens = opkiln::GenerateOptions().max_new_tokens;
  options.temperature = options.top_p = options.min_p = NAN;
  options.repetition_penalty = options.presence_penalty = options.frequency_penalty = NAN;
  options.top_k = options.seed = -1;
  return options;
}

const char* opkiln_load(const char* path, const opkiln_load_options* options,
                        opkiln_model** model) {
  return error_of([&] {
    require(model != nullptr, "model is NULL");
    *model = nullptr;
    require(path != nullptr, "path is NULL");
    const opkiln_load_options given = options != nullptr ? *options : opkiln_load_options();
    auto loaded = std::make_unique<opkiln_model>();
    OPKILN_TRY(loaded->model.load(path, {given.threads, given.mmap}));
    *model = loaded.release();
    return opkiln::Status::success();
  });
}

const char* opkiln_generate(opkiln_model* model, const opkiln_message* messages, size_t count,
                            const opkiln_options* options, opkiln_generation* result) {
  const auto prompt = [&] {
    std::vector<opkiln::Message> copies;
    for (size_t index = 0; index < count; ++index) {
      require(messages != nullptr && messages[index].role != nullptr &&
                  messages[index].content != nullptr,
              "a message's role or content is NULL");
      copies.push_back({messages[index].role, messages[index].content});
    }
    return copies;
  };
  return answer(model, &LanguageModel::generate, prompt, options, result);
}

const char* opkiln_complete(opkiln_model* model, const char* text, bool special,
                            const opkiln_options* options, opkiln_generation* result) {
  const auto prompt = [&] {
    require(text != nullptr, "text is NULL");
    return opkiln::RawText{text, special};
  };
  return answer(model, &LanguageModel::complete, prompt, options, result);
}

const char* opkiln_complete_tokens(opkiln_model* model, const int64_t* tokens, size_t count,
                                   const opkiln_options* options, opkiln_generation* result) {
  const auto prompt = [&] {
    require(tokens != nullptr || count == 0, "tokens is NULL");
    return std::vector<int64_t>(tokens, tokens + count);
  };
  return answer(model, &LanguageModel::complete_tokens, prompt, options, result);
}

void opkiln_stop(opkiln_model* model) {
  if (model != nullptr) model->model.stop();
}

const char* opkiln_reset(opkiln_model* model) {
  return error_of([&] {
    require(model != nullptr, "model is NULL");
    return model->model.reset();
  });
}

int64_t opkiln_context(const opkiln_model* model) {
  return model != nullptr ? model->model.context() : 0;
}

const char* opkiln_notice(const opkiln_model* model) {
  return model != nullptr ? model->model.notice() : "";
}

void opkiln_free(opkiln_model* model) { delete model; }
