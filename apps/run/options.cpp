#include "options.h"

#include <getopt.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <string_view>

#include "runtimes/executorch/program/program.h"

namespace opkiln::run {
namespace {

constexpr int kMaxRepeat = 100'000'000;
constexpr int kMaxNewTokens = 1 << 20;

// Those with no short form.
enum Flag : uint16_t {
  kProfile = 256,
  kMmap,
  kNoMmap,
  kTokens,
  kChat,
  kSystem,
  kRaw,
  kSpecial,
  kTemperature,
  kTopP,
  kTopK,
  kMinP,
  kRepetitionPenalty,
  kPresencePenalty,
  kFrequencyPenalty,
  kSeed,
  kStop,
  kIgnoreStop,
  kJson
};

std::optional<int64_t> as_integer(std::string_view text, int64_t least, int64_t most) {
  int64_t value = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  if (error != std::errc() || stop != end || value < least || value > most) return std::nullopt;
  return value;
}

UsageError wrong_value(const char* flag, const std::string& expected, std::string_view text) {
  return UsageError(std::string(flag) + " must be " + expected + ", got \"" + std::string(text) +
                    '"');
}

int64_t parse_count(const char* flag, const char* text, int64_t most, int64_t least = 1) {
  if (const auto value = as_integer(text, least, most)) return *value;
  throw wrong_value(flag, "from " + std::to_string(least) + " to " + std::to_string(most), text);
}

double parse_real(const char* flag, const char* text, const char* expected = "a number",
                  bool (*is_allowed)(double) = nullptr) {
  char* end = nullptr;
  const double value = std::strtod(text, &end);
  const bool is_number = end != text && *end == '\0' && std::isfinite(value);
  if (is_number && (is_allowed == nullptr || is_allowed(value))) return value;
  throw wrong_value(flag, expected, text);
}

std::vector<int64_t> parse_tokens(std::string_view text) {
  std::vector<int64_t> tokens;
  for (size_t start = 0; start <= text.size();) {
    const size_t end = std::min(text.find(',', start), text.size());
    std::string_view word = text.substr(start, end - start);
    word.remove_prefix(std::min(word.find_first_not_of(" \t\r\n"), word.size()));
    word = word.substr(0, word.find_last_not_of(" \t\r\n") + 1);
    const auto token = as_integer(word, 0, INT64_MAX);
    if (!token) throw wrong_value("--tokens", "ids such as 1,2,3", word);
    tokens.push_back(*token);
    start = end + 1;
  }
  return tokens;
}

// Returns false for a flag that is not about how the answer is made.
bool set_generate_option(GenerateOptions& options, int flag, const char* value) {
  switch (flag) {
    case 'n':
      options.max_new_tokens = parse_count("--max-new-tokens", value, kMaxNewTokens);
      return true;
    case kTemperature:
      options.temperature =
          parse_real("--temperature", value, "0 or more", [](double x) { return x >= 0; });
      return true;
    case kTopP:
      options.top_p = parse_real("--top-p", value, "above 0 and at most 1",
                                 [](double x) { return x > 0 && x <= 1; });
      return true;
    case kTopK:
      options.top_k = parse_count("--top-k", value, INT32_MAX, 0);
      return true;
    case kMinP:
      options.min_p =
          parse_real("--min-p", value, "from 0 to 1", [](double x) { return x >= 0 && x <= 1; });
      return true;
    case kRepetitionPenalty:
      options.repetition_penalty =
          parse_real("--repetition-penalty", value, "above 0", [](double x) { return x > 0; });
      return true;
    case kPresencePenalty:
      options.presence_penalty = parse_real("--presence-penalty", value);
      return true;
    case kFrequencyPenalty:
      options.frequency_penalty = parse_real("--frequency-penalty", value);
      return true;
    case kSeed:
      options.seed = parse_count("--seed", value, UINT32_MAX, 0);
      return true;
    case kStop:
      if (*value == '\0') throw wrong_value("--stop", "some text", value);
      options.stop.emplace_back(value);
      return true;
    case kIgnoreStop:
      return options.ignore_stop = true;
    default:
      return false;
  }
}

// Returns false for a flag that is not about text.
bool set_text_option(TextOptions& text, int flag, const char* value) {
  switch (flag) {
    case 'p':
      text.prompt = value;
      return true;
    case kTokens:
      text.tokens = parse_tokens(value);
      return true;
    case kSystem:
      text.system = value;
      return true;
    case kChat:
      return text.chat = true;
    case kRaw:
      return text.raw = true;
    case kSpecial:
      return text.special = text.raw = true;
    case kJson:
      return text.json = true;
    default:
      return set_generate_option(text.generate, flag, value);
  }
}

// Returns false for a flag that is not about running a method on tensors.
bool set_tensor_option(Options& options, int flag, const char* value) {
  switch (flag) {
    case 'i':
      options.inputs.emplace_back(value);
      return true;
    case 'o':
      options.outputs.emplace_back(value);
      return true;
    case 'r':
      options.repeat = parse_count("--repeat", value, kMaxRepeat);
      return true;
    case 'm':
      options.method = value;
      return true;
    default:
      return false;
  }
}

}  // namespace

const char* const kUsage = R"(usage: opkiln-run PROGRAM.pte [INPUT.npy ...] [options]
       opkiln-run MODEL.pte [PROMPT] [options]

Runs an ExecuTorch program, with opkiln's ops and the XNNPACK delegate.

  -l, --ops LIBRARY        also load these ops: an installed package's name, or a library's path
  -t, --threads N          how many threads (default: the performance cores, within any CPU quota)
      --mmap               map the file into memory, which loads sooner. Overwriting it in place
                           then ends the run with an error (default, except with --chat)
      --no-mmap            read the file, so that the run doesn't depend on it
      --profile            also report the time of each op
  -h, --help               show this text

On tensors:
  -i, --input FILE         the next input, the same as naming it after the program
  -o, --output FILE        where the next output goes, as .npy
  -r, --repeat N           run N times and report the median time (default: 1)
  -m, --method NAME        the method to run (default: forward)

To stream text from a model that `opkiln export` wrote:
  -p, --prompt TEXT        the same as PROMPT (default: standard input)
      --tokens 1,2,3       token ids in place of a prompt
      --chat               hold a conversation: each line of standard input is a turn
      --system TEXT        a system prompt
      --raw                continue the text, with no chat template
      --special            the same, and read control tokens in it; otherwise they stay text
  -n, --max-new-tokens N   default: 256
      --temperature T      default: 0, the likeliest token; with one of the next three, 1
      --top-p P            draw only from the likeliest tokens that hold this share
      --top-k K            draw only from the K likeliest tokens
      --min-p P            draw only from tokens with this share of the best one's chance
      --repetition-penalty R, --presence-penalty P, --frequency-penalty F
                           default: the model's own
      --seed N             default: a random one
      --stop TEXT          end the answer before this text; may be repeated
      --ignore-stop        go on past the model's stop tokens
      --json               print one JSON object, with timings, after each answer
)";

Options parse_options(int argc, char** argv) {
  static const option kFlags[] = {
      {"ops", required_argument, nullptr, 'l'},
      {"threads", required_argument, nullptr, 't'},
      {"mmap", no_argument, nullptr, kMmap},
      {"no-mmap", no_argument, nullptr, kNoMmap},
      {"profile", no_argument, nullptr, kProfile},
      {"help", no_argument, nullptr, 'h'},
      {"input", required_argument, nullptr, 'i'},
      {"output", required_argument, nullptr, 'o'},
      {"repeat", required_argument, nullptr, 'r'},
      {"method", required_argument, nullptr, 'm'},
      {"prompt", required_argument, nullptr, 'p'},
      {"tokens", required_argument, nullptr, kTokens},
      {"chat", no_argument, nullptr, kChat},
      {"system", required_argument, nullptr, kSystem},
      {"special", no_argument, nullptr, kSpecial},
      {"raw", no_argument, nullptr, kRaw},
      {"max-new-tokens", required_argument, nullptr, 'n'},
      {"temperature", required_argument, nullptr, kTemperature},
      {"top-p", required_argument, nullptr, kTopP},
      {"seed", required_argument, nullptr, kSeed},
      {"top-k", required_argument, nullptr, kTopK},
      {"min-p", required_argument, nullptr, kMinP},
      {"repetition-penalty", required_argument, nullptr, kRepetitionPenalty},
      {"presence-penalty", required_argument, nullptr, kPresencePenalty},
      {"frequency-penalty", required_argument, nullptr, kFrequencyPenalty},
      {"stop", required_argument, nullptr, kStop},
      {"ignore-stop", no_argument, nullptr, kIgnoreStop},
      {"json", no_argument, nullptr, kJson},
      {nullptr, 0, nullptr, 0}};
  Options options;
  const auto positional = [&](const char* path) {
    (options.program.empty() ? options.program : options.inputs.emplace_back()) = path;
  };
  // "-" returns plain arguments in their place, as flag 1; ":" leaves the complaints to us.
  for (int flag = 0;
       (flag = getopt_long(argc, argv, "-:l:t:hi:o:r:m:p:n:", kFlags, nullptr)) != -1;) {
    switch (flag) {
      case 1:
        positional(optarg);
        break;
      case 'l':
        options.op_libraries.emplace_back(optarg);
        break;
      case 't':
        options.threads = parse_count("--threads", optarg, executorch_runtime::kMaxThreads);
        break;
      case kMmap:
      case kNoMmap:
        options.mmap = flag == kMmap;
        break;
      case kProfile:
        options.profile = true;
        break;
      case 'h':
        options.help = true;
        break;
      case ':':
        throw UsageError(std::string(argv[optind - 1]) + " needs a value");
      default:
        if (set_text_option(options.text, flag, optarg)) {
          options.asks_for_text = true;
        } else if (set_tensor_option(options, flag, optarg)) {
          options.asks_for_tensors = true;
        } else {
          throw UsageError("unknown option " + std::string(argv[optind - 1]));
        }
    }
  }
  for (; optind < argc; ++optind) positional(argv[optind]);
  if (options.program.empty() && !options.help) throw UsageError("name a .pte to run");
  if (options.asks_for_text && options.asks_for_tensors) {
    throw UsageError("the options for text don't go with --input, --output, --repeat or --method");
  }
  const TextOptions& text = options.text;
  if ((text.chat || text.system) && (text.raw || text.tokens)) {
    throw UsageError("--chat and --system don't go with --raw, --special or --tokens");
  }
  return options;
}

}  // namespace opkiln::run
