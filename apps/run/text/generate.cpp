#include "text/generate.h"

#include <unistd.h>

#include <cerrno>
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <random>

#include "text/model.h"
#include "text/report.h"
#include "text/sampler.h"
#include "text/unicode.h"

namespace opkiln::run {
namespace {

constexpr size_t kMaxPromptBytes = size_t{1} << 24;

std::string read_standard_input() {
  if (isatty(STDIN_FILENO) != 0) {
    std::fputs("Type the prompt, then Ctrl-D on a line of its own.\n", stderr);
  }
  std::string text;
  char block[1 << 16];
  while (text.size() <= kMaxPromptBytes && std::feof(stdin) == 0 && std::ferror(stdin) == 0) {
    text.append(block, std::fread(block, 1, sizeof(block), stdin));
  }
  if (text.empty() || text.size() > kMaxPromptBytes || std::ferror(stdin) != 0) {
    throw std::runtime_error("the prompt on standard input must be 1 to " +
                             std::to_string(kMaxPromptBytes) + " bytes");
  }
  return text;
}

Tokens read_prompt(TextModel& model, const Options& options) {
  const TextOptions& text = options.text;
  if (options.inputs.size() + text.prompt.has_value() + text.tokens.has_value() > 1) {
    throw UsageError("give only one of PROMPT, --prompt and --tokens");
  }
  if (text.tokens) return *text.tokens;
  if (text.prompt) return model.encode(*text.prompt, text.raw);
  return model.encode(options.inputs.empty() ? read_standard_input() : options.inputs[0], text.raw);
}

void check_prompt(const Tokens& prompt, const TextModel& model) {
  if (prompt.empty()) throw std::runtime_error("the prompt is empty");
  if (static_cast<int64_t>(prompt.size()) >= model.context()) {
    throw std::runtime_error("the prompt has " + std::to_string(prompt.size()) +
                             " tokens, but the context limit is " +
                             std::to_string(model.context()) + ", which must also hold the answer");
  }
  for (const int64_t token : prompt) {
    if (token < model.vocabulary_size()) continue;
    throw std::runtime_error("token " + std::to_string(token) + " is outside the vocabulary of " +
                             std::to_string(model.vocabulary_size()));
  }
}

void print(const std::string& text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw std::runtime_error(std::string("can't write the output: ") + std::strerror(errno));
  }
}

// Turns tokens into text as they come, or into a list of ids if there is no tokenizer.
class Answer {
 public:
  Answer(const Codec* tokenizer, bool streams) : tokenizer_(tokenizer), streams_(streams) {}

  void push(int64_t token) {
    add(tokenizer_ != nullptr ? characters_.push(tokenizer_->bytes_of(token))
                              : (text_.empty() ? "" : ",") + std::to_string(token));
  }

  std::optional<std::string> finish() {
    add(characters_.finish());
    if (streams_) print("\n");
    return tokenizer_ != nullptr ? std::optional(text_) : std::nullopt;
  }

 private:
  void add(const std::string& piece) {
    text_ += piece;
    if (streams_) print(piece);
  }

  const Codec* tokenizer_;
  bool streams_;
  Utf8Stream characters_;
  std::string text_;
};

void generate(Program& program, TextModel& model, const TextOptions& options, Generation& result) {
  Sampler sampler(options.temperature.value_or(options.top_p ? 1 : 0), options.top_p.value_or(1),
                  options.seed ? *options.seed : std::random_device()());
  const auto next = [&](const Tokens& tokens, int64_t position, double& seconds) {
    const Clock::time_point start = Clock::now();
    const int64_t token = sampler(model.step(tokens, position), model.vocabulary_size());
    seconds += seconds_since(start);
    return token;
  };
  Answer answer(model.tokenizer(), !options.json);

  program.take_profile();
  int64_t token = next(result.prompt, 0, result.prefill_seconds);
  result.prefill_ops = program.take_profile();
  result.stop_reason = "stop";
  while (options.ignore_stop || !model.stops_at(token)) {
    result.tokens.push_back(token);
    answer.push(token);
    const auto made = static_cast<int64_t>(result.tokens.size());
    const auto length = static_cast<int64_t>(result.prompt.size()) + made;
    if (made == options.max_new_tokens || length == model.context()) {
      result.stop_reason = made == options.max_new_tokens ? "length" : "context";
      break;
    }
    token = next({token}, length - 1, result.decode_seconds);
    ++result.decode_steps;
  }
  result.decode_ops = program.take_profile();
  result.text = answer.finish();
}

}  // namespace

void generate_text(Program& program, const Options& options, Clock::time_point start) {
  TextModel model(program);
  Generation result;
  result.load_seconds = seconds_since(start);
  result.prompt = read_prompt(model, options);
  check_prompt(result.prompt, model);
  generate(program, model, options.text, result);
  if (options.text.json) return print(as_json(result));
  if (result.stop_reason == "context") {
    std::fprintf(stderr, "stopped at the context limit of %" PRId64 " tokens\n", model.context());
  }
  std::fputs(as_summary(result).c_str(), stderr);
}

}  // namespace opkiln::run
