#include "text/session/session.h"

#include <algorithm>
#include <stdexcept>

#include "text/session/clock.h"
#include "text/session/stop_strings.h"
#include "text/unicode.h"

namespace opkiln::text {
namespace {

// As in python/opkiln/_text/stop_strings.py.
constexpr size_t kMaxStopStrings = 256;
constexpr size_t kMaxStopLength = 1024;

int64_t length_of(const Tokens& tokens) { return static_cast<int64_t>(tokens.size()); }

// Turns tokens into text as they come, or into a list of ids if there is no tokenizer.
class Answer {
 public:
  Answer(const Codec& codec, std::vector<std::string> stops, const TextCallback& on_text,
         Generation& result)
      : codec_(codec), stops_(std::move(stops)), on_text_(on_text), result_(result) {}

  bool has_stop_string() const { return stops_.found(); }
  bool is_declined() const { return is_declined_; }

  void push(int64_t token) {
    const char* comma = result_.tokens.empty() ? "" : ",";
    result_.tokens.push_back(token);
    show(codec_.can_encode() ? stops_.push(characters_.push(codec_.bytes_of(token)))
                             : comma + std::to_string(token));
  }

  void finish() {
    show(stops_.push(characters_.finish()));
    show(stops_.finish());
  }

 private:
  // The result's text is exactly what the callback was given.
  void show(const std::string& piece) {
    if (piece.empty() || is_declined_) return;
    result_.text += piece;
    is_declined_ = on_text_ && !on_text_(piece);
  }

  const Codec& codec_;
  Utf8Stream characters_;
  StopStrings stops_;
  const TextCallback& on_text_;
  Generation& result_;
  bool is_declined_ = false;
};

}  // namespace

Tokens Session::encode(const std::vector<opkiln::Message>& messages) const {
  check_has_tokenizer();
  if (messages.empty()) throw std::runtime_error("there are no messages");
  if (!model_.codec().has_chat_template()) {
    if (messages.size() == 1 && messages[0].role == "user") {
      return encode(RawText{messages[0].content});
    }
    throw std::runtime_error(model_.path() +
                             " has no chat template, so it takes only one message, the user's");
  }
  std::vector<Message> turns;
  turns.reserve(messages.size());
  for (const opkiln::Message& message : messages) turns.push_back({message.role, message.content});
  return model_.codec().encode_chat(turns, model_.context());
}

Tokens Session::encode(const RawText& raw) const {
  check_has_tokenizer();
  return model_.codec().encode_raw(raw.text, raw.special, model_.context());
}

Generation Session::generate(Tokens prompt, const GenerateOptions& options,
                             const TextCallback& on_text,
                             const std::function<void()>& after_prefill) {
  check_request(prompt, options);
  const Tokens stop_tokens = options.ignore_stop ? Tokens() : model_.stop_tokens();
  std::vector<std::string> stops = options.stop;
  if (!options.ignore_stop) {
    stops.insert(stops.end(), model_.stop_strings().begin(), model_.stop_strings().end());
  }
  Sampler sampler(options, model_.penalties(), prompt, model_.stop_tokens());
  Generation result;
  result.prompt = std::move(prompt);
  Answer answer(model_.codec(), std::move(stops), on_text, result);

  const auto timed = [](auto find_token, double& seconds) {
    const Clock::time_point start = Clock::now();
    const std::optional<int64_t> token = find_token();
    seconds += seconds_since(start);
    return token;
  };
  const auto take = [&](std::optional<int64_t> token) -> std::optional<StopReason> {
    if (!token) return StopReason::kCancelled;
    if (std::count(stop_tokens.begin(), stop_tokens.end(), *token) != 0) return StopReason::kStop;
    answer.push(*token);
    if (answer.has_stop_string()) return StopReason::kStop;
    if (answer.is_declined() || is_cancelled_) return StopReason::kCancelled;
    if (length_of(result.tokens) == options.max_new_tokens) return StopReason::kLength;
    if (sequence_.length() + 1 == model_.context()) return StopReason::kContext;
    return std::nullopt;
  };

  model_.expect_length(length_of(result.prompt));
  auto token = timed([&] { return pick(sampler, prefill(result.prompt, result.cached_tokens)); },
                     result.prefill_seconds);
  if (after_prefill) after_prefill();
  std::optional<StopReason> reason;
  while (!(reason = take(token))) {
    token = timed([&] { return decode(sampler, result.tokens.back()); }, result.decode_seconds);
    ++result.decode_steps;
  }
  answer.finish();
  result.stop_reason = answer.has_stop_string() ? StopReason::kStop : *reason;
  return result;
}

void Session::check_request(const Tokens& prompt, const GenerateOptions& options) const {
  if (prompt.empty()) throw std::runtime_error("the prompt is empty");
  if (length_of(prompt) >= model_.context()) {
    throw std::runtime_error(
        "the prompt has " + std::to_string(prompt.size()) + " tokens, but the context limit is " +
        std::to_string(model_.context()) + ", which must also hold the answer");
  }
  for (const int64_t token : prompt) {
    if (token >= 0 && token < model_.vocabulary_size()) continue;
    throw std::runtime_error("token " + std::to_string(token) + " is outside the vocabulary of " +
                             std::to_string(model_.vocabulary_size()));
  }
  if (options.max_new_tokens < 1) {
    throw std::runtime_error("max_new_tokens must be 1 or more, got " +
                             std::to_string(options.max_new_tokens));
  }
  check_stop_strings(options.stop);
}

void Session::check_stop_strings(const std::vector<std::string>& stops) const {
  if (!stops.empty() && !model_.codec().can_encode()) {
    throw std::runtime_error("a stop string needs a tokenizer, and " + model_.path() +
                             " has none that C++ can run");
  }
  for (const std::string& stop : stops) {
    const std::optional<std::u32string> characters = from_utf8(stop);
    if (!characters) throw std::runtime_error("a stop string is not valid UTF-8");
    if (stops.size() > kMaxStopStrings || stop.empty() || characters->size() > kMaxStopLength) {
      throw std::runtime_error("stop must be at most " + std::to_string(kMaxStopStrings) +
                               " strings, each of 1 to " + std::to_string(kMaxStopLength) +
                               " characters");
    }
  }
}

void Session::check_has_tokenizer() const {
  if (model_.codec().can_encode()) return;
  try {
    model_.codec().encode_raw("", false, model_.context());
  } catch (const std::runtime_error& why) {
    throw std::runtime_error(model_.path() + ": " + why.what() + "; give the prompt as token ids");
  }
}

std::optional<int64_t> Session::pick(Sampler& sampler, const float* logits) const {
  if (logits == nullptr) return std::nullopt;
  return sampler.pick(logits, model_.vocabulary_size());
}

std::optional<int64_t> Session::decode(Sampler& sampler, int64_t token) {
  if (!model_.can_hold_logits()) return pick(sampler, extend(&token, 1));
  if (is_cancelled_) return std::nullopt;
  sequence_.advance(&token, 1, /*holds=*/true);
  return sampler.pick_held(model_);
}

const float* Session::prefill(const Tokens& prompt, int64_t& kept) {
  const Tokens& cached = sequence_.tokens();
  const auto ends = std::mismatch(cached.begin(), cached.end(), prompt.begin(), prompt.end());
  int64_t shared = ends.first - cached.begin();
  // The last token is run again for its logits, unless the request is repeated.
  if (shared == length_of(prompt) && prompt.size() != last_prompt_length_) --shared;
  sequence_.go_back(shared);
  kept = sequence_.length();
  if (kept == length_of(prompt)) return after_last_prompt_.data();

  if (has_later_prompts_) sequence_.expect_prompt(shared, length_of(prompt));
  last_prompt_length_ = 0;
  const float* logits = extend(&prompt[kept], length_of(prompt) - kept);
  if (logits == nullptr) return nullptr;
  after_last_prompt_.assign(logits, logits + model_.vocabulary_size());
  last_prompt_length_ = prompt.size();
  return logits;
}

const float* Session::extend(const int64_t* tokens, int64_t count) {
  const float* logits = nullptr;
  const int64_t start = sequence_.length();
  for (int64_t done = 0; done < count; done = sequence_.length() - start) {
    if (is_cancelled_) return nullptr;
    logits = sequence_.advance(tokens + done, count - done);
  }
  return logits;
}

}  // namespace opkiln::text
