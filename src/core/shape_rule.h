// Shape rules as data.
// python/opkiln/_ops/shapes.py evaluates the same programs on symbolic sizes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "opkiln/status.h"
#include "opkiln/tensor_view.h"

namespace opkiln::core {

inline constexpr int kMaxSymbols = 64;

// The names that one op's rules use. "size[0]" and "len(tensors)" are names of their own.
using SymbolNames = std::vector<std::string>;

// One step of an expression in postfix order.
struct Term {
  enum class Code { kNumber, kSymbol, kAdd, kSubtract, kMultiply, kDivide, kCeilDiv, kMin, kMax };
  Code code;
  int64_t value;  // The number, or the symbol's index.
};

struct SizeRule {
  std::string text;
  std::vector<Term> terms;
  bool is_bound = false;  // at_most(...)
  bool is_sum = false;    // *NAME: it may differ between a list's tensors, and NAME is its sum.

  // The symbol's index if the rule is a bare name, which can take the size that it finds.
  std::optional<int> bare_symbol;
};

struct ShapeRule {
  std::optional<int> ellipsis;  // How many sizes come before "...".
  std::vector<SizeRule> sizes;
};

// Parses "[..., K / 2]", adding the names it meets to `symbols`.
Status parse_shape(std::string_view text, SymbolNames& symbols, ShapeRule& rule);

// False on overflow or division by zero.
bool evaluate(const SizeRule& rule, const int64_t* symbol_values, int64_t& value);

const char* name_of(Term::Code code);

}  // namespace opkiln::core
