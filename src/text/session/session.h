// A language model and its cache: what opkiln/text.h and opkiln-run both stand on.
#pragma once

#include <atomic>
#include <functional>
#include <optional>

#include "opkiln/text.h"
#include "text/session/model.h"
#include "text/session/sequence.h"

namespace opkiln::text {

// Every failure is a std::runtime_error, after which the session is still usable.
class Session {
 public:
  // Without `has_later_prompts`, it spends no time or memory on ways back into a prompt.
  explicit Session(executorch_runtime::Program& program, bool has_later_prompts = true)
      : model_(program), sequence_(model_), has_later_prompts_(has_later_prompts) {}

  const TextModel& model() const { return model_; }

  Tokens encode(const std::vector<opkiln::Message>& messages) const;
  Tokens encode(const RawText& raw) const;

  // `after_prefill` is for a profiler.
  Generation generate(Tokens prompt, const GenerateOptions& options, const TextCallback& on_text,
                      const std::function<void()>& after_prefill = {});

  // Any thread may cancel the running answer. The next one needs a call of `resume` first.
  void cancel() { is_cancelled_ = true; }
  void resume() { is_cancelled_ = false; }

  void reset() { sequence_.go_back(0); }

 private:
  void check_request(const Tokens& prompt, const GenerateOptions& options) const;
  void check_stop_strings(const std::vector<std::string>& stops) const;
  void check_has_tokenizer() const;
  // Both return the next token, or none if they are cancelled.
  std::optional<int64_t> pick(Sampler& sampler, const float* logits) const;
  std::optional<int64_t> decode(Sampler& sampler, int64_t token);
  // Both return the last token's logits, or null if they are cancelled. The first runs what the
  // cache lacks of a prompt, and the second runs tokens after all that it holds.
  const float* prefill(const Tokens& prompt, int64_t& kept);
  const float* extend(const int64_t* tokens, int64_t count);

  TextModel model_;
  Sequence sequence_;
  bool has_later_prompts_;
  // One token alone is rounded otherwise than within a prompt. With these, a request that is
  // repeated draws the same tokens.
  size_t last_prompt_length_ = 0;
  std::vector<float> after_last_prompt_;
  std::atomic<bool> is_cancelled_ = false;
};

}  // namespace opkiln::text
