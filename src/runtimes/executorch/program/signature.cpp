#include "runtimes/executorch/program/signature.h"

#include <executorch/runtime/core/exec_aten/util/scalar_type_util.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <sstream>

#include "runtimes/executorch/dtypes.h"
#include "runtimes/executorch/program/verify.h"

namespace opkiln::executorch_runtime {
namespace {

// In doubles, which hold any product of sizes that fits in memory, and never trap.
double (*find_operation(const std::string& name))(double, double) {
  static const std::map<std::string, double (*)(double, double)> kOperations = {
      {"+", [](double a, double b) { return a + b; }},
      {"*", [](double a, double b) { return a * b; }},
      {"/", [](double a, double b) { return a / b; }},
      {"//", [](double a, double b) { return std::floor(a / b); }},
      {"%", [](double a, double b) { return a - std::floor(a / b) * b; }},
      {"**", [](double a, double b) { return std::pow(a, b); }},
      {"min", [](double a, double b) { return std::min(a, b); }},
      {"max", [](double a, double b) { return std::max(a, b); }},
      {"==", [](double a, double b) { return a == b ? 1.0 : 0.0; }},
      {"<", [](double a, double b) { return a < b ? 1.0 : 0.0; }}};
  const auto found = kOperations.find(name);
  return found != kOperations.end() ? found->second : nullptr;
}

std::string name_of_type(ScalarType type) {
  const DType dtype = from_scalar_type(type);
  return dtype != DType::kOther ? name_of(dtype) : ::executorch::runtime::toString(type);
}

std::string kind_of(const Value& value) {
  constexpr const char* kKinds[] = {"None", "a tensor", "an int", "a float", "a bool", "a string"};
  return kKinds[value.index()];
}

// Of anything but a tensor.
std::string spell(const Value& value) {
  std::ostringstream text;
  text.precision(17);
  if (const auto* number = std::get_if<int64_t>(&value)) text << *number;
  if (const auto* number = std::get_if<double>(&value)) text << *number;
  if (const auto* flag = std::get_if<bool>(&value)) text << (*flag ? "True" : "False");
  if (const auto* string = std::get_if<std::string_view>(&value)) text << '"' << *string << '"';
  return text.str();
}

}  // namespace

Signature::Signature(std::vector<Value> traced, const std::string& dimensions,
                     const std::string& constraints)
    : traced_(std::move(traced)), letters_(traced_.size()) {
  std::istringstream fields(dimensions);
  for (std::string& letters : letters_) std::getline(fields, letters, ',');
  std::istringstream lines(constraints);
  for (std::string line; std::getline(lines, line);) {
    constraints_.push_back(parse_constraint(line));
  }
}

Signature::Constraint Signature::parse_constraint(const std::string& line) const {
  constexpr const char* kFault = "a constraint on its inputs is malformed";
  Constraint constraint;
  std::istringstream words(line);
  std::getline(words, constraint.text, '\t');
  size_t depth = 0;
  for (std::string spelled; words >> spelled;) {
    Word& word = constraint.words.emplace_back();
    std::istringstream letters(spelled);
    char colon = 0;
    if ((word.operation = find_operation(spelled)) != nullptr) {
      expect(depth-- >= 2, kFault);
      continue;
    }
    ++depth;
    if (spelled.find(':') == std::string::npos) {
      expect(!(letters >> word.number).fail(), kFault);
      continue;
    }
    letters >> word.input >> colon >> word.dim;
    const auto input = static_cast<size_t>(word.input);
    const auto* tensor = input < traced_.size() ? std::get_if<Tensor>(&traced_[input]) : nullptr;
    expect(tensor != nullptr && word.dim < tensor->shape.size(), kFault);
    constraint.last_input = std::max(constraint.last_input, input);
  }
  expect(depth == 1 && constraint.last_input < traced_.size(), kFault);
  return constraint;
}

void Signature::check(const std::vector<Value>& inputs) const {
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (inputs[index].index() != traced_[index].index()) {
      throw InputError(
          index, "must be " + kind_of(traced_[index]) + ", got " + kind_of(inputs[index]), true);
    }
    const bool is_tensor = std::holds_alternative<Tensor>(inputs[index]);
    is_tensor ? check_tensor(index, inputs[index]) : check_number(index, inputs[index]);
  }
  std::vector<double> stack;
  for (const Constraint& constraint : constraints_) {
    for (const Word& word : constraint.words) {
      if (word.operation != nullptr) {
        const double right = stack.back();
        stack.pop_back();
        stack.back() = word.operation(stack.back(), right);
      } else if (word.input >= 0) {
        stack.push_back(static_cast<double>(std::get<Tensor>(inputs[word.input]).shape[word.dim]));
      } else {
        stack.push_back(word.number);
      }
    }
    if (stack.back() == 1) continue;
    const auto* tensor = std::get_if<Tensor>(&inputs[constraint.last_input]);
    throw InputError(constraint.last_input,
                     "has shape " + describe_shape(tensor != nullptr ? tensor->shape : Shape()) +
                         ", but the program was exported for " + constraint.text);
  }
}

void Signature::check_tensor(size_t index, const Value& input) const {
  const auto& tensor = std::get<Tensor>(input);
  const auto& largest = std::get<Tensor>(traced_[index]);
  if (tensor.type != largest.type) {
    throw InputError(index,
                     "must be " + name_of_type(largest.type) + ", got " + name_of_type(tensor.type),
                     true);
  }
  const auto is_fixed = [&](size_t dim) {
    return dim < letters_[index].size() && letters_[index][dim] == 'f';
  };
  bool fits = tensor.shape.size() == largest.shape.size();
  for (size_t dim = 0; fits && dim < largest.shape.size(); ++dim) {
    const int64_t size = tensor.shape[dim];
    fits = is_fixed(dim) ? size == largest.shape[dim] : size <= largest.shape[dim];
  }
  if (fits) return;
  std::string expected;
  for (size_t dim = 0; dim < largest.shape.size(); ++dim) {
    expected += std::string(dim > 0 ? ", " : "") + (is_fixed(dim) ? "" : "at most ") +
                std::to_string(largest.shape[dim]);
  }
  throw InputError(
      index, "was exported with shape [" + expected + "], got " + describe_shape(tensor.shape));
}

// Export bakes a number in. ExecuTorch would let a float that is close to it pass.
void Signature::check_number(size_t index, const Value& input) const {
  if (spell(input) == spell(traced_[index])) return;
  throw InputError(index, "was exported as the constant " + spell(traced_[index]) + ", got " +
                              spell(input) + "; pass a tensor for a value that changes");
}

}  // namespace opkiln::executorch_runtime
