// opkiln/text.h: a Session whose exceptions become values.
#include <atomic>

#include "opkiln/executorch.h"
#include "opkiln/text.h"
#include "text/session/errors.h"
#include "text/session/session.h"

namespace opkiln {

struct LanguageModel::State {
  State(const std::string& path, bool maps) : program(path, maps), session(program) {}

  executorch_runtime::Program program;
  text::Session session;
  std::atomic<bool> is_busy = false;
};

LanguageModel::LanguageModel() noexcept = default;
LanguageModel::~LanguageModel() = default;
LanguageModel::LanguageModel(LanguageModel&&) noexcept = default;
LanguageModel& LanguageModel::operator=(LanguageModel&&) noexcept = default;

Status LanguageModel::load(const std::string& path, const LoadOptions& options) noexcept {
  OPKILN_REQUIRE(state_ == nullptr || !state_->is_busy, "the model is busy with another call");
  OPKILN_REQUIRE(options.threads >= 0 && options.threads <= executorch_runtime::kMaxThreads,
                 "threads must be from 0 to %d, got %d", executorch_runtime::kMaxThreads,
                 options.threads);
  OPKILN_TRY(register_with_executorch(opkiln_ops_opkiln()));
  return text::as_status([&] {
    if (options.threads > 0) executorch_runtime::set_thread_count(options.threads);
    state_ = std::make_unique<State>(path, options.mmap);
  });
}

template <class Step>
Status LanguageModel::use(Step step) noexcept {
  OPKILN_REQUIRE(state_ != nullptr, "no model is loaded");
  OPKILN_REQUIRE(!state_->is_busy.exchange(true), "the model is busy with another call");
  state_->session.resume();
  const Status status = text::as_status([&] { step(state_->session); });
  state_->is_busy = false;
  return status;
}

Status LanguageModel::generate(const std::vector<Message>& messages, const GenerateOptions& options,
                               Generation& result, const TextCallback& on_text) noexcept {
  return use([&](text::Session& session) {
    result = session.generate(session.encode(messages), options, on_text);
  });
}

Status LanguageModel::complete(const RawText& text, const GenerateOptions& options,
                               Generation& result, const TextCallback& on_text) noexcept {
  return use([&](text::Session& session) {
    result = session.generate(session.encode(text), options, on_text);
  });
}

Status LanguageModel::complete_tokens(const std::vector<int64_t>& tokens,
                                      const GenerateOptions& options, Generation& result,
                                      const TextCallback& on_text) noexcept {
  return use([&](text::Session& session) { result = session.generate(tokens, options, on_text); });
}

void LanguageModel::stop() noexcept {
  if (state_ != nullptr) state_->session.cancel();
}

Status LanguageModel::reset() noexcept {
  return use([](text::Session& session) { session.reset(); });
}

int64_t LanguageModel::context() const noexcept {
  return state_ != nullptr ? state_->session.model().context() : 0;
}

const char* LanguageModel::notice() const noexcept {
  return state_ != nullptr ? state_->program.notice().c_str() : "";
}

}  // namespace opkiln
