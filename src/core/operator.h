#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/shape_rule.h"
#include "opkiln/detail/op_table.h"

namespace opkiln::core {

using detail::Kind;
using detail::Role;

// ExecuTorch can't call an op that has no output, so one that only mutates is given an empty one.
// It lies just past the op's own struct of arguments.
inline constexpr size_t kEmptyOutputOffset = detail::kMaxArgsBytes;

// The value of an argument that is no tensor, or None.
using Scalar =
    std::variant<std::monostate, int64_t, double, bool, std::string, std::vector<int64_t>, DType>;

// A declared argument, with its strings parsed.
struct Argument : detail::ArgSpec {
  ShapeRule shape_rule;
  std::optional<int> dtype_argument;  // dtype_source, as an index.
  std::vector<std::string> choice_names;
  Scalar default_scalar;  // default_value, if there is one.

  // One tensor, or a list of them.
  bool is_tensor() const { return kind == Kind::kTensor || is_tensor_list(); }
  bool is_tensor_list() const { return kind == Kind::kTensorList; }
  bool is_output() const { return role == Role::kOutput; }
  bool is_tensor_input() const { return is_tensor() && !is_output(); }
  bool has_count() const { return !shape_rule.sizes.empty() && shape_rule.sizes[0].is_bound; }
};

// A name in a shape rule that stands for an integer argument, an element of a list of integers, or
// the length of a list of tensors.
struct ScalarSymbol {
  int symbol;
  int argument;
  int element;
};

// An op of PyTorch's that a declared op stands for.
struct ForeignOp {
  std::string name;  // "library::op", or "library::op.overload".
  // For each of its leading arguments, the declared op's input that takes it, or "_" for none.
  std::vector<std::string> inputs;
};

// A declaration that has been checked and is ready to call.
struct Operator {
  const detail::OpSpec* spec = nullptr;
  std::string library;
  std::string full_name;       // "library::op"
  std::string out_name;        // "library::op.out"
  std::vector<Argument> args;  // Inputs, then outputs.
  int input_count = 0;
  SymbolNames symbols;
  std::vector<ScalarSymbol> scalar_symbols;
  std::vector<ForeignOp> stands_for;  // Read this, since an older table's spec ends before its own.

  int output_count() const { return static_cast<int>(args.size()) - input_count; }
  std::optional<int> find(std::string_view argument) const;
};

// An app that links only the ops of its program leaves their backward ops behind.
enum class BackwardOps { kRequired, kMayBeAbsent };

// Checks every declaration of `table`. An error names the op and the mistake.
Status compile_library(const detail::OpTable& table, std::vector<Operator>& ops,
                       BackwardOps backward_ops = BackwardOps::kRequired);

}  // namespace opkiln::core
