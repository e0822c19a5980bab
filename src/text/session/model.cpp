#include "text/session/model.h"

#include <algorithm>

namespace opkiln::text {
namespace {

using ::executorch::aten::ScalarType;
using executorch_runtime::Program;
using executorch_runtime::Shape;
using executorch_runtime::Tensor;
using executorch_runtime::Value;

// The constant methods are those of python/opkiln/_text/methods.py.
constexpr const char* kVersion = "opkiln_text_version";
constexpr int64_t kCurrentVersion = 2;
constexpr const char* kSampleRows = "opkiln::_sample_rows";

// Null unless the values are one tensor of that type.
const Tensor* only_tensor(const std::vector<Value>& values, ScalarType type) {
  const auto* tensor = values.size() == 1 ? std::get_if<Tensor>(values.data()) : nullptr;
  return tensor != nullptr && tensor->type == type ? tensor : nullptr;
}

}  // namespace

bool TextModel::is_one(const Program& program) { return program.has_method(kVersion); }

TextModel::TextModel(Program& program)
    : program_(program),
      version_(read_version()),
      context_(read_count("opkiln_context")),
      max_tokens_(read_count("opkiln_max_tokens")),
      stop_tokens_(read_all<int64_t>("opkiln_stop_tokens")),
      penalties_(read_penalties()),
      codec_(read_codec()) {
  const Tensor* logits = only_tensor(program.load("forward").outputs, ScalarType::Float);
  if (logits == nullptr || logits->numel() < 1) throw damaged("forward");
  vocabulary_size_ = logits->numel();
  for (const std::string_view text : read_all<std::string_view>("opkiln_stop_strings")) {
    if (!text.empty()) stop_strings_.emplace_back(text);
  }
  read_rewind_limit();
  can_hold_logits_ = program.can_follow("forward", kSampleRows);
}

void TextModel::expect_length(int64_t length) {
  if (2 * length >= context_) program_.expect_full_use("forward");
}

const float* TextModel::step(const int64_t* tokens, int64_t count, int64_t position, bool holds) {
  const Shape shape = version_ == 1 ? Shape{count} : Shape{1, count};
  const std::vector<Value> inputs = {Tensor{ScalarType::Long, shape, tokens},
                                     Tensor{ScalarType::Long, {1}, &position}};
  try {
    if (holds) {
      program_.start("forward", inputs);
      return nullptr;
    }
    const std::vector<Value> outputs = program_.run("forward", inputs);
    const Tensor* logits = only_tensor(outputs, ScalarType::Float);
    if (logits == nullptr || logits->numel() != vocabulary_size_) throw damaged("forward");
    return static_cast<const float*>(logits->data);
  } catch (const executorch_runtime::InputError&) {
    throw damaged("forward");
  }
}

const int64_t* TextModel::sample_held(const std::vector<Tensor>& others) {
  program_.follow("forward", kSampleRows, others);
  return static_cast<const int64_t*>(program_.collect("forward").data);
}

template <class T>
std::vector<T> TextModel::read_all(const std::string& method) {
  std::vector<T> items;
  if (!program_.has_method(method)) return items;
  for (const Value& value : program_.run(method, {})) {
    if (!std::holds_alternative<T>(value)) throw damaged(method);
    items.push_back(std::get<T>(value));
  }
  return items;
}

template <class T>
T TextModel::read_one(const std::string& method, T otherwise) {
  const std::vector<T> items = read_all<T>(method);
  return items.empty() ? otherwise : items[0];
}

int64_t TextModel::read_count(const char* method) {
  const auto count = read_one<int64_t>(method, 0);
  if (count < 1) throw damaged(method);
  return count;
}

int64_t TextModel::read_version() {
  if (!is_one(program_)) {
    throw std::runtime_error(path() + " is not a language model; `opkiln export` writes those");
  }
  const int64_t version = read_count(kVersion);
  if (version <= kCurrentVersion) return version;
  throw std::runtime_error(path() + " has text format " + std::to_string(version) +
                           ", and this opkiln reads up to " + std::to_string(kCurrentVersion));
}

Codec TextModel::read_codec() {
  try {
    return Codec([&](const char* method) -> std::optional<Numbers> {
      if (!program_.has_method(method)) return std::nullopt;
      const std::vector<Value> values = program_.run(method, {});
      const Tensor* words = only_tensor(values, ScalarType::Int);
      if (words == nullptr) throw damaged(method);
      return Numbers(static_cast<const int32_t*>(words->data), words->numel());
    });
  } catch (const DamagedTables& error) {
    throw std::runtime_error(path() + ": " + error.what());
  }
}

Penalties TextModel::read_penalties() {
  Penalties penalties;
  penalties.repetition = read_one("opkiln_repetition_penalty", penalties.repetition);
  penalties.presence = read_one("opkiln_presence_penalty", penalties.presence);
  penalties.frequency = read_one("opkiln_frequency_penalty", penalties.frequency);
  penalties.no_repeat_ngram_size = read_one<int64_t>("opkiln_no_repeat_ngram_size", 0);
  penalties.min_length = read_one<int64_t>("opkiln_min_length", 0);
  penalties.min_new_tokens = read_one<int64_t>("opkiln_min_new_tokens", 0);
  penalties.suppress_tokens = read_all<int64_t>("opkiln_suppress_tokens");
  penalties.begin_suppress_tokens = read_all<int64_t>("opkiln_begin_suppress_tokens");
  return penalties;
}

void TextModel::read_rewind_limit() {
  max_rewind_ = std::min(read_one("opkiln_max_rewind", context_), context_);
  if (max_rewind_ < 0) throw damaged("opkiln_max_rewind");
  if (!program_.has_method("opkiln_max_rewind")) return;
  fleeting_bytes_ = read_count("opkiln_fleeting_bytes");
  if (fleeting_bytes_ > program_.state_bytes("forward")) throw damaged("opkiln_fleeting_bytes");
}

std::runtime_error TextModel::damaged(const std::string& what) const {
  return std::runtime_error(path() + ": " + what + " is damaged");
}

}  // namespace opkiln::text
