// Uses opkiln/text.h and text_c.h as an app would. tests/python/test_runner_text.py gives it a
// model, and expects it to print nothing. With a second argument, it answers what it reads.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <iterator>
#include <sstream>
#include <stdexcept>
#include <thread>

#include "opkiln/text.h"
#include "opkiln/text_c.h"

#define EXPECT(condition)                                        \
  if (!(condition)) {                                            \
    std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition); \
    std::exit(1);                                                \
  }

namespace opkiln {
namespace {

bool mentions(const char* error, const char* text) {
  return error != nullptr && std::strstr(error, text) != nullptr;
}

GenerateOptions some_tokens() {
  GenerateOptions options;
  options.max_new_tokens = 20;
  options.ignore_stop = true;
  return options;
}

Generation answer(LanguageModel& model, const TextCallback& on_text = {}) {
  Generation done;
  EXPECT(model.generate({{"user", "Hello"}}, some_tokens(), done, on_text).ok());
  return done;
}

void check_streaming_and_the_cache(LanguageModel& model) {
  std::string streamed;
  const Generation first = answer(model, [&](std::string_view piece) {
    streamed += piece;
    return true;
  });
  EXPECT(first.tokens.size() == 20 && first.cached_tokens == 0 && streamed == first.text);
  const Generation again = answer(model);
  EXPECT(again.tokens == first.tokens && again.cached_tokens == int64_t(first.prompt.size()));
  Generation shorter;
  const std::vector<int64_t> start(first.prompt.begin(), first.prompt.begin() + 3);
  EXPECT(model.complete_tokens(start, some_tokens(), shorter).ok() && shorter.cached_tokens == 2);
  EXPECT(answer(model).cached_tokens >= 3);
  EXPECT(model.reset().ok() && answer(model).cached_tokens == 0);
}

void check_stopping_early(LanguageModel& model) {
  const Generation whole = answer(model);
  const auto from_another_thread = [&](std::string_view) {
    std::thread([&] { model.stop(); }).join();
    return true;
  };
  for (const Generation& cut : {answer(model, [](std::string_view) { return false; }),
                                answer(model, from_another_thread)}) {
    EXPECT(cut.stop_reason == StopReason::kCancelled && cut.tokens.size() < 5);
  }
  EXPECT(answer(model).tokens == whole.tokens);
}

void check_errors(LanguageModel& model, const char* not_a_model) {
  const Generation whole = answer(model);
  Generation done;
  GenerateOptions wrong;
  wrong.top_p = 2;
  const auto throws = [](std::string_view) -> bool { throw std::runtime_error("thrown"); };
  EXPECT(mentions(LanguageModel().reset().message(), "no model is loaded"));
  EXPECT(mentions(model.load(not_a_model).message(), "is not an ExecuTorch program"));
  EXPECT(mentions(model.complete({"a"}, wrong, done).message(), "top_p"));
  EXPECT(mentions(model.complete({"\xff"}, {}, done).message(), "UTF-8"));
  EXPECT(mentions(model.complete_tokens({-1}, {}, done).message(), "vocabulary"));
  EXPECT(mentions(model.generate({}, {}, done).message(), "no messages"));
  EXPECT(mentions(model.complete({"a"}, some_tokens(), done, throws).message(), "thrown"));
  answer(model, [&](std::string_view) {
    EXPECT(mentions(model.reset().message(), "busy"));
    return false;
  });
  EXPECT(answer(model).tokens == whole.tokens);
}

void check_c(const char* path, const Generation& expected) {
  opkiln_model* model = nullptr;
  EXPECT(mentions(opkiln_load("absent.pte", nullptr, &model), "absent.pte") && model == nullptr);
  EXPECT(mentions(opkiln_reset(nullptr), "NULL"));
  EXPECT(opkiln_load(path, nullptr, &model) == nullptr && opkiln_context(model) == 2048);
  opkiln_options options = opkiln_default_options();
  options.max_new_tokens = 20;
  options.ignore_stop = true;
  opkiln_message message = {"user", nullptr};
  opkiln_generation done;
  EXPECT(mentions(opkiln_generate(model, &message, 1, &options, &done), "NULL"));
  message.content = "Hello";
  EXPECT(opkiln_generate(model, &message, 1, &options, &done) == nullptr);
  EXPECT(std::string(done.text, done.text_length) == expected.text);
  options.on_text = [](const char*, size_t, void*) { return false; };
  EXPECT(opkiln_complete_tokens(model, done.prompt, done.prompt_count, &options, &done) == nullptr);
  EXPECT(mentions(done.stop_reason, "cancelled") && done.tokens[0] == expected.tokens[0]);
  opkiln_free(model);
}

// Each line of the input is how many tokens to write, then a prompt's ids. Each line of the output
// is how many of those were cached, then the answer's.
void answer_each_line(LanguageModel& model) {
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream numbers(line);
    GenerateOptions options = some_tokens();
    numbers >> options.max_new_tokens;
    const std::vector<int64_t> prompt(std::istream_iterator<int64_t>(numbers), {});
    Generation done;
    EXPECT(model.complete_tokens(prompt, options, done).ok());
    std::cout << done.cached_tokens;
    for (const int64_t token : done.tokens) std::cout << ' ' << token;
    std::cout << '\n' << std::flush;
  }
}

}  // namespace
}  // namespace opkiln

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  opkiln::LanguageModel model;
  EXPECT(argc >= 2 && model.load(argv[1]).ok());
  std::fputs(model.notice(), stderr);
  if (argc > 2) {
    opkiln::answer_each_line(model);
    return 0;
  }
  opkiln::check_streaming_and_the_cache(model);
  opkiln::check_stopping_early(model);
  opkiln::check_errors(model, argv[0]);
  opkiln::check_c(argv[1], opkiln::answer(model));
}
