#include "generate.h"

#include <unistd.h>

#include <cerrno>
#include <cinttypes>
#include <cstdio>
#include <cstring>

#include "report.h"
#include "text/session/session.h"

namespace opkiln::run {
namespace {

constexpr size_t kMaxPromptBytes = size_t{1} << 24;
constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

bool is_typed() { return isatty(STDIN_FILENO) != 0; }

// Up to `delimiter`, which is dropped, or to the end.
std::string read_standard_input(int delimiter) {
  std::string text;
  for (int byte = 0; (byte = getchar_unlocked()) != delimiter && byte != EOF;) {
    if (text.size() == kMaxPromptBytes) {
      throw std::runtime_error("the prompt on standard input must be at most " +
                               std::to_string(kMaxPromptBytes) + " bytes");
    }
    text += static_cast<char>(byte);
  }
  if (std::ferror(stdin) != 0) {
    throw std::runtime_error(std::string("can't read standard input: ") + std::strerror(errno));
  }
  if (text.rfind(kByteOrderMark, 0) == 0) text.erase(0, kByteOrderMark.size());
  return text;
}

std::string read_whole_prompt() {
  if (is_typed()) std::fputs("Type the prompt, then Ctrl-D on a line of its own.\n", stderr);
  std::string text = read_standard_input(EOF);
  if (text.empty()) throw std::runtime_error("the prompt on standard input is empty");
  return text;
}

// The next line that is not blank, or nothing at the end.
std::optional<std::string> read_turn() {
  while (std::feof(stdin) == 0) {
    if (is_typed()) std::fputs("> ", stderr);
    std::string line = read_standard_input('\n');
    if (!line.empty() && line.back() == '\r') line.pop_back();
    if (line.find_first_not_of(" \t") != std::string::npos) return line;
  }
  return std::nullopt;
}

std::optional<std::string> prompt_in_arguments(const Options& options) {
  const TextOptions& text = options.text;
  if (options.inputs.size() + text.prompt.has_value() + text.tokens.has_value() > 1) {
    throw UsageError("give only one of PROMPT, --prompt and --tokens");
  }
  return options.inputs.empty() ? text.prompt : options.inputs[0];
}

bool print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw std::runtime_error(std::string("can't write the output: ") + std::strerror(errno));
  }
  return true;
}

// Prints the answer to a prompt, and returns its text.
std::string answer(text::Session& session, text::Tokens prompt, const TextOptions& options,
                   Profiler& profiler, double load_seconds) {
  Report report;
  report.has_text = session.model().codec().can_encode();
  report.load_seconds = load_seconds;
  report.done =
      session.generate(std::move(prompt), options.generate, options.json ? TextCallback() : print,
                       [&] { report.prefill_ops = profiler.take(); });
  report.decode_ops = profiler.take();
  print(options.json ? as_json(report) : "\n");
  if (!options.json) {
    if (report.done.stop_reason == StopReason::kContext) {
      std::fprintf(stderr, "stopped at the context limit of %" PRId64 " tokens\n",
                   session.model().context());
    }
    std::fputs(as_summary(report).c_str(), stderr);
  }
  return report.done.text;
}

}  // namespace

void generate_text(executorch_runtime::Program& program, const Options& options, Profiler& profiler,
                   Clock::time_point start) {
  const TextOptions& text = options.text;
  std::optional<std::string> prompt = prompt_in_arguments(options);
  text::Session session(program, /*has_later_prompts=*/text.chat);
  const double load_seconds = seconds_since(start);
  const auto answer_to = [&](text::Tokens tokens) {
    return answer(session, std::move(tokens), text, profiler, load_seconds);
  };
  if ((text.chat || text.system) && !session.model().codec().has_chat_template()) {
    throw std::runtime_error(program.path() + " has no chat template, which " +
                             (text.chat ? "--chat" : "--system") + " needs");
  }

  std::vector<Message> messages;
  if (text.system) messages.push_back({"system", *text.system});
  if (text.tokens) {
    answer_to(*text.tokens);
  } else if (!text.chat) {
    messages.push_back({"user", prompt ? *prompt : read_whole_prompt()});
    answer_to(text.raw ? session.encode(RawText{messages.back().content, text.special})
                       : session.encode(messages));
  } else {
    for (auto turn = prompt ? prompt : read_turn(); turn; turn = read_turn()) {
      messages.push_back({"user", *turn});
      messages.push_back({"assistant", answer_to(session.encode(messages))});
    }
  }
}

}  // namespace opkiln::run
