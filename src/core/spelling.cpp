#include "core/spelling.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <locale>
#include <optional>
#include <sstream>
#include <string>

namespace opkiln::core {
namespace {

constexpr std::string_view kPythonKeywords =
    " False None True and as assert async await break class continue def del elif else except "
    "finally for from global if import in is lambda nonlocal not or pass raise return try while "
    "with yield ";

bool is_identifier(std::string_view text) {
  if (text.empty() || std::isdigit(static_cast<unsigned char>(text[0])) != 0) return false;
  return std::all_of(text.begin(), text.end(),
                     [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; });
}

bool is_wrapped(std::string_view text, char open, char close) {
  return text.size() >= 2 && text.front() == open && text.back() == close;
}

std::string_view unwrap(std::string_view text) { return text.substr(1, text.size() - 2); }

std::optional<int64_t> integer_for(const Argument& arg, std::string_view text) {
  int64_t value = 0;
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  const bool is_whole = error == std::errc() && stop == text.data() + text.size();
  return is_whole && value >= arg.min && value <= arg.max ? std::optional(value) : std::nullopt;
}

std::optional<std::vector<int64_t>> list_for(const Argument& arg, std::string_view text) {
  if (!is_wrapped(text, '[', ']')) return std::nullopt;
  std::vector<int64_t> values;
  for (text = unwrap(text); !text.empty();) {
    const size_t comma = std::min(text.find(','), text.size());
    const std::optional<int64_t> value = integer_for(arg, text.substr(0, comma));
    if (!value) return std::nullopt;
    values.push_back(*value);
    text.remove_prefix(std::min(text.find_first_not_of(' ', comma + 1), text.size()));
  }
  return values;
}

// Only the spellings that Python and PyTorch's schemas both take.
bool is_number(std::string_view text) {
  const auto accept = [&](std::string_view any_of) {
    const bool found = !text.empty() && any_of.find(text[0]) != std::string_view::npos;
    text.remove_prefix(found ? 1 : 0);
    return found;
  };
  const auto digits = [&] {
    bool found = false;
    while (accept("0123456789")) found = true;
    return found;
  };
  accept("-");
  if (!digits()) return false;
  if (accept(".")) digits();
  if (accept("e")) {
    accept("+-");
    if (!digits()) return false;
  }
  return text.empty();
}

// strtod follows the program's locale, and Apple's from_chars reads no floats.
std::optional<double> number_in(std::string_view text) {
  std::istringstream stream{std::string(text)};
  stream.imbue(std::locale::classic());
  double value = 0;
  return is_number(text) && stream >> value ? std::optional(value) : std::nullopt;
}

std::optional<bool> truth_in(std::string_view text) {
  return text == "True" || text == "False" ? std::optional(text == "True") : std::nullopt;
}

std::optional<std::string> choice_for(const Argument& arg, std::string_view text) {
  const bool is_choice =
      (is_wrapped(text, '\'', '\'') || is_wrapped(text, '"', '"')) &&
      std::count(arg.choice_names.begin(), arg.choice_names.end(), unwrap(text)) != 0;
  return is_choice ? std::optional<std::string>(unwrap(text)) : std::nullopt;
}

// Returns null, or what the default should have been.
const char* read_default(Argument& arg, std::string_view text) {
  const auto keep = [&](const auto& value, const char* expected) {
    if (value) arg.default_scalar = *value;
    return value ? nullptr : expected;
  };
  switch (arg.kind) {
    case Kind::kInt:
      return keep(integer_for(arg, text), "an integer in its range");
    case Kind::kFloat:
      return keep(number_in(text), "a number such as 0.5 or 1e-5");
    case Kind::kBool:
      return keep(truth_in(text), "True or False");
    case Kind::kChoice:
      return keep(choice_for(arg, text), "one of its choices, in quotes");
    case Kind::kIntList:
      return keep(list_for(arg, text), "a list such as [1, 1], in its range");
    case Kind::kTensor:
    case Kind::kTensorList:
      return "None";
    case Kind::kDType:
      break;
  }
  return "left out, since a dtype has none";
}

bool is_op_name(std::string_view text) {
  const size_t colons = text.find("::");
  if (colons == std::string_view::npos || !is_identifier(text.substr(0, colons))) return false;
  text.remove_prefix(colons + 2);
  const size_t dot = text.find('.');
  return is_identifier(text.substr(0, dot)) &&
         (dot == std::string_view::npos || is_identifier(text.substr(dot + 1)));
}

}  // namespace

Status check_argument_name(const Argument& arg) {
  const std::string name = arg.name != nullptr ? arg.name : "";
  OPKILN_REQUIRE(is_identifier(name), "its name must be an identifier");
  OPKILN_REQUIRE(kPythonKeywords.find(" " + name + " ") == std::string_view::npos && name != "self",
                 "its name can't be self or a Python keyword");
  OPKILN_REQUIRE(name != "out" || arg.is_output(), "its name is kept for the output");
  return Status::success();
}

Status parse_default(Argument& arg) {
  if (arg.default_value == nullptr) return Status::success();
  if (std::string_view(arg.default_value) == "None") {
    OPKILN_REQUIRE(arg.optional, "its default is None, so its member must be a std::optional");
    return Status::success();
  }
  const char* expected = read_default(arg, arg.default_value);
  OPKILN_REQUIRE(expected == nullptr, "its default, %s, must be %s", arg.default_value, expected);
  return Status::success();
}

Status parse_foreign_op(const Operator& op, std::string_view text, ForeignOp& foreign) {
  foreign.name = text.substr(0, text.find('('));
  text.remove_prefix(foreign.name.size());
  OPKILN_REQUIRE(is_op_name(foreign.name) && (text.empty() || is_wrapped(text, '(', ')')),
                 "it must look like \"aten::cummax\" or \"aten::sort.stable(x, _, dim)\"");
  const auto inputs_end = op.args.begin() + op.input_count;
  if (text.empty()) {
    for (auto arg = op.args.begin(); arg != inputs_end; ++arg) {
      foreign.inputs.emplace_back(arg->name);
    }
    return Status::success();
  }
  const auto is_listed = [&](const std::string& name) {
    return std::count(foreign.inputs.begin(), foreign.inputs.end(), name) != 0;
  };
  for (text = unwrap(text); !text.empty();) {
    const size_t comma = std::min(text.find(','), text.size());
    const std::string name(text.substr(0, comma));
    OPKILN_REQUIRE(name == "_" || (op.find(name).value_or(op.input_count) < op.input_count &&
                                   !is_listed(name)),
                   "\"%s\" must be _ or an input, listed once", name.c_str());
    foreign.inputs.push_back(name);
    text.remove_prefix(std::min(text.find_first_not_of(' ', comma + 1), text.size()));
  }
  for (auto arg = op.args.begin(); arg != inputs_end; ++arg) {
    OPKILN_REQUIRE(arg->default_value != nullptr || is_listed(arg->name),
                   "it must list %s, which has no default", arg->name);
  }
  return Status::success();
}

}  // namespace opkiln::core
