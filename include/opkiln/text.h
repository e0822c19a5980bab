// Text from a language model that `opkiln export` wrote. Link the CMake target opkiln::text.
//
//   opkiln::LanguageModel model;
//   OPKILN_TRY(model.load("model.pte"));
//   std::vector<opkiln::Message> messages = {{"user", "Why is the sky blue?"}};
//   opkiln::Generation answer;
//   OPKILN_TRY(model.generate(messages, {}, answer, [](std::string_view piece) {
//     std::cout << piece << std::flush;
//     return true;
//   }));
//   messages.push_back({"assistant", answer.text});
//
// A call is stateless: pass the whole conversation each time, and the model computes only what is
// not in its cache yet. Nothing here prints or throws. opkiln/text_c.h is the same for C.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "opkiln/macros.h"
#include "opkiln/status.h"

namespace opkiln {

// All text is UTF-8. The content stays text: it never becomes one of the template's markers.
struct Message {
  std::string role;  // "system", "user" or "assistant".
  std::string content;
};

// A text to continue, with no chat template.
struct RawText {
  std::string text;
  bool special = false;  // Whether control tokens in it, such as <|im_end|>, are read as such.
};

struct LoadOptions {
  // ExecuTorch has one pool for the process, so this can't change while a model is loaded.
  // 0 leaves a running pool as it is, and fits a new one to the performance cores and CPU quota.
  int threads = 0;
  // Maps the file into memory and does not copy it, so loading is quicker and the system can evict
  // the weights. Overwriting the file in place then makes each call fail, or kills the process.
  bool mmap = false;
};

struct GenerateOptions {
  int64_t max_new_tokens = 256;
  // 0 picks the likeliest token. The default is 0, or 1 if one of the next three is given.
  std::optional<double> temperature;
  std::optional<double> top_p;   // Keeps the likeliest tokens that hold this share.
  std::optional<int64_t> top_k;  // Keeps this many of the likeliest tokens. 0 is all.
  std::optional<double> min_p;   // Keeps the tokens with this share of the best one's chance.
  // Each defaults to the model's own.
  std::optional<double> repetition_penalty;
  std::optional<double> presence_penalty;
  std::optional<double> frequency_penalty;
  // It gives the same tokens as in Python, and starts afresh at each call. The default is random.
  std::optional<uint32_t> seed;
  std::vector<std::string> stop;  // The text ends before the first of these.
  bool ignore_stop = false;       // Goes on past the model's own stop tokens and strings.
};

enum class StopReason : int32_t {
  kStop,       // A stop token or a stop string came.
  kLength,     // max_new_tokens was reached.
  kContext,    // The context is full.
  kCancelled,  // The callback returned false, or stop() was called.
};

constexpr const char* name_of(StopReason reason) {
  constexpr const char* kNames[] = {"stop", "length", "context", "cancelled"};
  return kNames[static_cast<int>(reason)];
}

struct Generation {
  std::string text;             // For a model with no tokenizer, the tokens as in "5,17,3".
  std::vector<int64_t> tokens;  // Without the stop token.
  std::vector<int64_t> prompt;
  int64_t cached_tokens = 0;  // How many of the prompt's were not computed again.
  StopReason stop_reason = StopReason::kLength;
  // Prefill ends with the first new token. Each later one, or a stop token, is a decode step.
  double prefill_seconds = 0;
  double decode_seconds = 0;
  int64_t decode_steps = 0;
};

// Gets each new piece of text, which is whole characters. Returning false stops the answer.
using TextCallback = std::function<bool(std::string_view piece)>;

// One model and its cache. It serves one call at a time, and a second meanwhile is an error.
class OPKILN_EXPORT LanguageModel {
 public:
  LanguageModel() noexcept;
  ~LanguageModel();
  LanguageModel(LanguageModel&&) noexcept;
  LanguageModel& operator=(LanguageModel&&) noexcept;

  // Also registers opkiln's ops with ExecuTorch. A failure leaves the earlier model, if any.
  Status load(const std::string& path, const LoadOptions& options = {}) noexcept;

  // The model stays usable after an error. If it has no chat template, it takes only one message,
  // the user's, as raw text.
  Status generate(const std::vector<Message>& messages, const GenerateOptions& options,
                  Generation& result, const TextCallback& on_text = {}) noexcept;
  Status complete(const RawText& text, const GenerateOptions& options, Generation& result,
                  const TextCallback& on_text = {}) noexcept;
  Status complete_tokens(const std::vector<int64_t>& tokens, const GenerateOptions& options,
                         Generation& result, const TextCallback& on_text = {}) noexcept;

  // Ends the running answer after the model's current step. Any thread may call it.
  void stop() noexcept;

  // Forgets what is cached, so that the next call computes its whole prompt.
  Status reset() noexcept;

  // The most tokens that a prompt and its answer can have, or 0 before load().
  int64_t context() const noexcept;

  // A sentence for the user if a model that was exported for a GPU runs on the CPU, or else "".
  const char* notice() const noexcept;

 private:
  struct State;
  template <class Step>
  Status use(Step step) noexcept;

  std::unique_ptr<State> state_;
};

}  // namespace opkiln
