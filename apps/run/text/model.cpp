#include "text/model.h"

#include <executorch/extension/tensor/tensor_ptr.h>

#include <algorithm>

#include "text/unicode.h"

namespace opkiln::run {
namespace {

using ::executorch::aten::ScalarType;

// The constant methods of python/opkiln/_text/methods.py.
constexpr int64_t kCurrentVersion = 2;
constexpr const char* kVersion = "opkiln_text_version";
constexpr const char* kContext = "opkiln_context";
constexpr const char* kMaxTokens = "opkiln_max_tokens";
constexpr const char* kStopTokens = "opkiln_stop_tokens";

bool is_one_tensor(const std::vector<EValue>& values, ScalarType type) {
  return values.size() == 1 && values[0].isTensor() && values[0].toTensor().scalar_type() == type;
}

auto as_tensor(const int64_t* values, int64_t count) {
  return ::executorch::extension::make_tensor_ptr({static_cast<int32_t>(count)},
                                                  static_cast<void*>(const_cast<int64_t*>(values)),
                                                  ScalarType::Long);
}

}  // namespace

bool TextModel::is_one(Program& program) { return program.has_method(kVersion); }

TextModel::TextModel(Program& program) : program_(program) {
  if (!is_one(program)) {
    throw std::runtime_error(program.path() +
                             " is not a language model; `opkiln export` writes those");
  }
  if (const int64_t version = read_count(kVersion); version > kCurrentVersion) {
    throw std::runtime_error(program.path() + " has text format " + std::to_string(version) +
                             ", and this opkiln reads " + std::to_string(kCurrentVersion));
  }
  context_ = read_count(kContext);
  max_tokens_ = read_count(kMaxTokens);
  const auto logits = program.load("forward").output_tensor_meta(0);
  if (!logits.ok() || logits->sizes().size() != 1 || logits->sizes()[0] < 1)
    throw damaged("forward");
  vocabulary_size_ = logits->sizes()[0];
  if (program.has_method(kStopTokens)) {
    for (const EValue& token : program.run(kStopTokens, {})) {
      if (!token.isInt()) throw damaged(kStopTokens);
      stop_tokens_.insert(token.toInt());
    }
  }
  codec_.emplace([&](const char* method) -> std::optional<Numbers> {
    if (!program_.has_method(method)) return std::nullopt;
    const std::vector<EValue> values = program_.run(method, {});
    if (!is_one_tensor(values, ScalarType::Int)) throw damaged(method);
    const auto& packed = values[0].toTensor();
    return Numbers(packed.const_data_ptr<int32_t>(), packed.numel());
  });
}

Tokens TextModel::encode(std::string_view prompt, bool raw) {
  if (raw || !codec_->has_chat_template()) return codec_->encode_raw(prompt, false, context_);
  return codec_->encode_chat({{"user", std::string(prompt)}}, context_);
}

const float* TextModel::step(const Tokens& tokens, int64_t position) {
  const auto count = static_cast<int64_t>(tokens.size());
  if (2 * count >= context_) program_.expect_full_use("forward");
  std::vector<EValue> outputs;
  for (int64_t first = 0; first < count; first += max_tokens_) {
    const int64_t place = position + first;
    auto piece = as_tensor(&tokens[first], std::min(max_tokens_, count - first));
    if (program_.load("forward").input_tensor_meta(0)->sizes().size() == 2) {
      piece = ::executorch::extension::make_tensor_ptr(piece,
                                                       {1, static_cast<int32_t>(piece->numel())});
    }
    outputs = program_.run("forward", {*piece, *as_tensor(&place, 1)});
  }
  if (!is_one_tensor(outputs, ScalarType::Float) ||
      outputs[0].toTensor().numel() != vocabulary_size_) {
    throw damaged("forward");
  }
  return outputs[0].toTensor().const_data_ptr<float>();
}

int64_t TextModel::read_count(const char* method) {
  const std::vector<EValue> values = program_.run(method, {});
  if (values.size() != 1 || !values[0].isInt() || values[0].toInt() < 1) throw damaged(method);
  return values[0].toInt();
}

std::runtime_error TextModel::damaged(const std::string& what) const {
  return std::runtime_error(program_.path() + ": " + what + " is damaged");
}

}  // namespace opkiln::run
