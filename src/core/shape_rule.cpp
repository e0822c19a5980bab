#include "core/shape_rule.h"

#include <algorithm>
#include <cctype>
#include <charconv>

namespace opkiln::core {
namespace {

using Code = Term::Code;

constexpr size_t kMaxTerms = 32;
constexpr size_t kMaxRuleLength = 512;  // Also bounds the parser's recursion.

// Recursive descent. Each method returns false at the first thing that it can't read.
class Parser {
 public:
  Parser(std::string_view text, SymbolNames& symbols) : rest_(text), symbols_(symbols) {}

  bool shape(ShapeRule& rule) {
    if (!accept("[")) return false;
    if (accept("]")) return at_end();
    do {
      if (!rule.ellipsis && accept("...")) {
        rule.ellipsis = static_cast<int>(rule.sizes.size());
      } else if (!size(rule.sizes.emplace_back())) {
        return false;
      }
    } while (accept(","));
    return accept("]") && at_end();
  }

  std::string_view rest() const { return rest_; }

 private:
  bool size(SizeRule& rule) {
    skip_spaces();
    const std::string_view start = rest_;
    terms_ = &rule.terms;
    rule.is_sum = accept("*");
    rule.is_bound = !rule.is_sum && accept("at_most(");
    if (!sum() || (rule.is_bound && !accept(")"))) return false;
    rule.text = start.substr(0, start.size() - rest_.size());
    if (!rule.is_bound && rule.terms.size() == 1 && rule.terms[0].code == Code::kSymbol) {
      rule.bare_symbol = static_cast<int>(rule.terms[0].value);
    }
    return rule.terms.size() <= kMaxTerms && (!rule.is_sum || rule.bare_symbol);
  }

  bool sum() {
    if (!product()) return false;
    for (;;) {
      const bool adds = accept("+");
      if (!adds && !accept("-")) return true;
      if (!product()) return false;
      emit(adds ? Code::kAdd : Code::kSubtract);
    }
  }

  bool product() {
    if (!atom()) return false;
    for (;;) {
      const bool multiplies = accept("*");
      if (!multiplies && !accept("/")) return true;
      if (!atom()) return false;
      emit(multiplies ? Code::kMultiply : Code::kDivide);
    }
  }

  bool atom() {
    if (accept("(")) return sum() && accept(")");
    for (const Code code : {Code::kCeilDiv, Code::kMin, Code::kMax}) {
      if (accept(std::string(name_of(code)) + "(")) {
        return sum() && accept(",") && sum() && accept(")") && emit(code);
      }
    }
    int64_t value = 0;
    return number(value) ? emit(Code::kNumber, value) : symbol();
  }

  std::string identifier() {
    skip_spaces();
    size_t length = 0;
    while (length < rest_.size() &&
           (std::isalnum(static_cast<unsigned char>(rest_[length])) != 0 || rest_[length] == '_')) {
      ++length;
    }
    std::string name(rest_.substr(0, length));
    rest_.remove_prefix(length);
    return name;
  }

  bool symbol() {
    std::string name = identifier();
    if (name.empty()) return false;
    if (name == "len" && accept("(")) {
      name = "len(" + identifier() + ")";
      if (!accept(")")) return false;
    } else if (accept("[")) {
      int64_t index = 0;
      if (!number(index) || index < 0 || index >= IntList::kCapacity || !accept("]")) return false;
      name += "[" + std::to_string(index) + "]";
    }
    auto found = std::find(symbols_.begin(), symbols_.end(), name);
    if (found == symbols_.end()) found = symbols_.insert(found, name);
    return emit(Code::kSymbol, found - symbols_.begin());
  }

  bool number(int64_t& value) {
    skip_spaces();
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (error != std::errc()) return false;
    rest_.remove_prefix(static_cast<size_t>(end - rest_.data()));
    return true;
  }

  bool emit(Code code, int64_t value = 0) {
    terms_->push_back({code, value});
    return true;
  }

  bool accept(std::string_view token) {
    const std::string_view before = rest_;
    skip_spaces();
    const bool found = rest_.substr(0, token.size()) == token;
    rest_ = found ? rest_.substr(token.size()) : before;
    return found;
  }

  bool at_end() {
    skip_spaces();
    return rest_.empty();
  }

  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size())); }

  std::string_view rest_;
  SymbolNames& symbols_;
  std::vector<Term>* terms_ = nullptr;
};

// Rounds as Python's // does, or up.
bool divide(int64_t a, int64_t b, bool up, int64_t& result) {
  if (b == 0 || (a == INT64_MIN && b == -1)) return false;
  result = a / b;
  const bool exact_is_above = (a < 0) == (b < 0);
  if (a % b != 0 && exact_is_above == up) result += up ? 1 : -1;
  return true;
}

bool apply(Code code, int64_t a, int64_t b, int64_t& result) {
  switch (code) {
    case Code::kAdd:
      return !__builtin_add_overflow(a, b, &result);
    case Code::kSubtract:
      return !__builtin_sub_overflow(a, b, &result);
    case Code::kMultiply:
      return !__builtin_mul_overflow(a, b, &result);
    case Code::kDivide:
    case Code::kCeilDiv:
      return divide(a, b, code == Code::kCeilDiv, result);
    default:
      result = code == Code::kMin ? std::min(a, b) : std::max(a, b);
      return true;
  }
}

}  // namespace

const char* name_of(Code code) {
  constexpr const char* kNames[] = {"number", "symbol",   "+",   "-",  "*",
                                    "/",      "ceil_div", "min", "max"};
  return kNames[static_cast<int>(code)];
}

Status parse_shape(std::string_view text, SymbolNames& symbols, ShapeRule& rule) {
  OPKILN_REQUIRE(text.size() <= kMaxRuleLength, "its shape is longer than %zu characters",
                 kMaxRuleLength);
  Parser parser(text, symbols);
  OPKILN_REQUIRE(parser.shape(rule),
                 "can't read its shape \"%s\" at \"%s\"; a shape looks like \"[..., N, K / 2]\"",
                 std::string(text).c_str(), std::string(parser.rest()).c_str());
  OPKILN_REQUIRE(rule.sizes.size() <= kMaxRank, "its shape has more than %d sizes", kMaxRank);
  OPKILN_REQUIRE(symbols.size() <= kMaxSymbols, "the shapes use more than %d names", kMaxSymbols);
  return Status::success();
}

bool evaluate(const SizeRule& rule, const int64_t* symbol_values, int64_t& value) {
  // The top of the stack is kept apart, since most rules have one term.
  int64_t top = 0;
  int64_t below[kMaxTerms];
  size_t depth = 0;
  for (const Term& term : rule.terms) {
    if (term.code == Code::kNumber || term.code == Code::kSymbol) {
      below[depth++] = top;
      top = term.code == Code::kNumber ? term.value : symbol_values[term.value];
    } else if (depth == 0 || !apply(term.code, below[--depth], top, top)) {
      return false;
    }
  }
  value = top;
  return true;
}

}  // namespace opkiln::core
