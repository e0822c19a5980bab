#include "core/operator.h"

#include <algorithm>
#include <bitset>
#include <cstddef>
#include <cstring>

#include "core/spelling.h"

namespace opkiln::core {
namespace {

constexpr size_t kMaxOutNameLength = 99;  // ExecuTorch's buffer for an operator's name.

bool is_blank(const char* text) { return text == nullptr || *text == '\0'; }

std::vector<std::string> split_choices(std::string_view text) {
  std::vector<std::string> names(1);
  for (const char c : text) {
    if (c == '|') {
      names.emplace_back();
    } else {
      names.back() += c;
    }
  }
  return names;
}

Status compile_tensor(Operator& op, Argument& arg) {
  OPKILN_TRY(parse_shape(is_blank(arg.shape) ? "" : arg.shape, op.symbols, arg.shape_rule));
  for (size_t dim = 0; dim < arg.shape_rule.sizes.size(); ++dim) {
    const bool leads = dim == 0 && arg.shape_rule.ellipsis != 0;
    OPKILN_REQUIRE(!arg.shape_rule.sizes[dim].is_bound || (arg.is_output() && leads),
                   "at_most() can only be the first size of an output");
    OPKILN_REQUIRE(!arg.shape_rule.sizes[dim].is_sum || arg.is_tensor_list(),
                   "only a TensorList can have a size with *");
  }
  OPKILN_REQUIRE(arg.added_to == nullptr || !arg.is_tensor_list(), "a list can't be added_to()");
  if (arg.dtype_source == nullptr) {
    const size_t count = std::bitset<32>(arg.dtypes.mask).count();
    OPKILN_REQUIRE(count > 0 && !arg.dtypes.has(DType::kOther), "it needs a set of real dtypes");
    OPKILN_REQUIRE(!arg.is_output() || count == 1, "an output needs one dtype, or dtype_of()");
    return Status::success();
  }
  arg.dtype_argument = op.find(arg.dtype_source);
  const Argument* source = arg.dtype_argument ? &op.args[*arg.dtype_argument] : nullptr;
  OPKILN_REQUIRE(
      source && !source->optional && (source->is_tensor() || source->kind == Kind::kDType),
      "dtype_of(\"%s\") must name an earlier tensor or dtype that is not optional",
      arg.dtype_source);
  return Status::success();
}

Status compile_argument(Operator& op, Argument& arg) {
  OPKILN_TRY(check_argument_name(arg));
  OPKILN_REQUIRE(!op.find(arg.name), "it is declared twice");
  OPKILN_REQUIRE(!is_blank(arg.doc), "it needs a description");
  for (const Argument& earlier : op.args) {
    OPKILN_REQUIRE(earlier.offset != arg.offset, "it uses the same member as %s", earlier.name);
    OPKILN_REQUIRE(arg.is_output() || !earlier.is_output(), "inputs must come before outputs");
    OPKILN_REQUIRE(arg.is_output() || arg.default_value || !earlier.default_value,
                   "it needs a default, since %s before it has one", earlier.name);
  }
  OPKILN_REQUIRE(!arg.is_output() || !arg.default_value, "an output can't have a default");
  OPKILN_REQUIRE(!arg.symbolic || arg.kind == Kind::kInt || arg.kind == Kind::kIntList,
                 "only integers can be symbolic()");
  OPKILN_REQUIRE(!(arg.autocast || arg.batchable) || (arg.is_tensor() && arg.role == Role::kInput),
                 "only a tensor input can be autocast() or batchable()");
  if (arg.kind == Kind::kChoice) arg.choice_names = split_choices(arg.choices ? arg.choices : "");
  OPKILN_REQUIRE(arg.min <= arg.max, "its range() is empty");
  OPKILN_TRY(parse_default(arg));
  return arg.is_tensor() ? compile_tensor(op, arg) : Status::success();
}

Status find_scalar_symbols(Operator& op) {
  for (size_t symbol = 0; symbol < op.symbols.size(); ++symbol) {
    const std::string& name = op.symbols[symbol];
    if (name.back() == ')') {
      const std::optional<int> list = op.find(name.substr(4, name.size() - 5));
      OPKILN_REQUIRE(list && op.args[*list].is_tensor_list() && !op.args[*list].optional,
                     "a shape uses %s, which must name a TensorList that is not optional",
                     name.c_str());
      op.scalar_symbols.push_back({static_cast<int>(symbol), *list, 0});
      continue;
    }
    const size_t bracket = name.find('[');
    const bool indexed = bracket != std::string::npos;
    const std::optional<int> index = op.find(name.substr(0, bracket));
    if (!index && !indexed) continue;
    OPKILN_REQUIRE(index && !op.args[*index].optional &&
                       op.args[*index].kind == (indexed ? Kind::kIntList : Kind::kInt),
                   "a shape uses %s, which must be %s that is not optional", name.c_str(),
                   indexed ? "an element of a list" : "an integer");
    const int element = indexed ? std::atoi(name.c_str() + bracket + 1) : 0;
    op.scalar_symbols.push_back({static_cast<int>(symbol), *index, element});
  }
  return Status::success();
}

// Every name that a shape needs must have a value whichever optional inputs are None.
Status check_symbols_are_known(const Operator& op) {
  using Known = std::bitset<kMaxSymbols>;
  const auto bare_names = [](const Argument& arg) {
    Known names;
    for (const SizeRule& size : arg.shape_rule.sizes) {
      if (size.bare_symbol && !arg.is_output()) names.set(*size.bare_symbol);
    }
    return names;
  };
  Known always;
  bool ellipsis_is_known = false;
  for (const ScalarSymbol& scalar : op.scalar_symbols) always.set(scalar.symbol);
  for (const Argument& arg : op.args) {
    if (arg.optional || arg.is_output()) continue;
    always |= bare_names(arg);
    ellipsis_is_known |= arg.shape_rule.ellipsis.has_value();
  }
  for (const Argument& arg : op.args) {
    OPKILN_REQUIRE(!arg.is_output() || !arg.shape_rule.ellipsis || ellipsis_is_known,
                   "the shape of %s has \"...\", but no required input's has", arg.name);
    const Known known = always | bare_names(arg);
    for (const SizeRule& size : arg.shape_rule.sizes) {
      for (const Term& term : size.terms) {
        OPKILN_REQUIRE(term.code != Term::Code::kSymbol || known[term.value],
                       "the shape of %s uses %s, which is neither an integer argument nor a size "
                       "of a required input",
                       arg.name, op.symbols[term.value].c_str());
      }
    }
  }
  return Status::success();
}

Status check_batchable(const Operator& op) {
  for (const Argument& arg : op.args) {
    if (!arg.batchable) continue;
    for (const Argument& other : op.args) {
      const bool takes_batch = &other == &arg || other.role != Role::kInput;
      OPKILN_REQUIRE(!takes_batch || (other.shape_rule.ellipsis && !other.has_count()),
                     "%s is batchable(), so the shape of %s needs \"...\" and no at_most()",
                     arg.name, other.name);
    }
  }
  return Status::success();
}

Status check_kernels(const detail::OpSpec& spec) {
  bool has_reference = false;
  for (const detail::KernelSpec& kernel : spec.kernels) {
    OPKILN_REQUIRE(kernel.run.function != nullptr, "one of its kernels is null");
    has_reference |= kernel.device == Device::kCpu && kernel.isa == Isa::kReference;
    for (const auto* other = spec.kernels.begin(); other != &kernel; ++other) {
      OPKILN_REQUIRE(other->device != kernel.device || other->isa != kernel.isa,
                     "it has two %s kernels", name_of(kernel.device));
    }
  }
  OPKILN_REQUIRE(has_reference, "it needs a plain CPU kernel: op.kernel(Device::kCpu, function)");
  return Status::success();
}

Status add_argument(Operator& op, const detail::ArgSpec& declared) {
  OPKILN_REQUIRE(op.args.size() < detail::kMaxArgs, "it has more than %d arguments and outputs",
                 detail::kMaxArgs);
  Argument arg;
  static_cast<detail::ArgSpec&>(arg) = declared;
  const Status status = compile_argument(op, arg);
  OPKILN_REQUIRE(status.ok(), "argument %s: %s", arg.name ? arg.name : "", status.message());
  op.input_count += arg.is_output() ? 0 : 1;
  op.args.push_back(std::move(arg));
  return Status::success();
}

detail::ArgSpec empty_output() {
  detail::ArgSpec arg;
  arg.name = "out";
  arg.doc = "Empty. ExecuTorch needs every op to return a tensor.";
  arg.shape = "[0]";
  arg.role = Role::kOutput;
  arg.dtypes = DType::kUInt8;
  arg.offset = kEmptyOutputOffset;
  return arg;
}

Status compile_op(Operator& op) {
  const detail::OpSpec& spec = *op.spec;
  OPKILN_REQUIRE(spec.mistake == nullptr, "%s", spec.mistake);
  OPKILN_REQUIRE(op.out_name.size() <= kMaxOutNameLength, "its name is too long for ExecuTorch");
  OPKILN_REQUIRE(op.full_name.back() != '_',
                 "its name can't end in an underscore, which ExecuTorch keeps for ATen's ops");
  OPKILN_REQUIRE(!is_blank(spec.doc), "it needs a description: op.doc(\"...\")");
  OPKILN_REQUIRE(
      !spec.args.overflowed() && !spec.kernels.overflowed() && !spec.backward_ops.overflowed(),
      "an op has at most %d arguments, %d kernels and %d backward ops", detail::kMaxArgs,
      detail::kMaxKernels, detail::kMaxBackwardOps);
  for (const detail::ArgSpec& declared : spec.args) OPKILN_TRY(add_argument(op, declared));
  const auto any = [&](auto test) { return std::any_of(op.args.begin(), op.args.end(), test); };
  OPKILN_REQUIRE(any([](const Argument& arg) { return arg.is_tensor_input() && !arg.optional; }),
                 "it needs a tensor input that is not optional, which decides the device");
  const bool mutates = any([](const Argument& arg) { return arg.role == Role::kMutated; });
  OPKILN_REQUIRE(mutates || op.output_count() > 0, "it needs an output or a mutated argument");
  OPKILN_REQUIRE(!mutates || spec.backward_ops.size == 0,
                 "an op with a mutated argument can't have a backward op");
  if (op.output_count() == 0) OPKILN_TRY(add_argument(op, empty_output()));
  for (const Argument& arg : op.args) {
    if (arg.added_to == nullptr) continue;
    const std::optional<int> target = op.find(arg.added_to);
    OPKILN_REQUIRE(target && op.args[*target].is_output(),
                   "argument %s: added_to(\"%s\") must name an output", arg.name, arg.added_to);
  }
  OPKILN_TRY(find_scalar_symbols(op));
  OPKILN_TRY(check_symbols_are_known(op));
  OPKILN_TRY(check_batchable(op));
  return check_kernels(spec);
}

Status add_foreign_ops(Operator& op) {
  const auto& declared = op.spec->stands_for;
  OPKILN_REQUIRE(!declared.overflowed(), "an op stands for at most %d others",
                 detail::kMaxForeignOps);
  for (const char* text : declared) {
    text = text != nullptr ? text : "";
    const Status status = parse_foreign_op(op, text, op.stands_for.emplace_back());
    OPKILN_REQUIRE(status.ok(), "stands_for(\"%s\"): %s", text, status.message());
  }
  const auto is_mutated = [](const Argument& arg) { return arg.role == Role::kMutated; };
  OPKILN_REQUIRE(op.stands_for.empty() || std::none_of(op.args.begin(), op.args.end(), is_mutated),
                 "an op with a mutated argument can't stand for another");
  return Status::success();
}

Status check_backward(const Operator& op, const Operator& backward) {
  constexpr std::string_view kPrefix = "grad_";
  for (const Argument& arg : backward.args) {
    const std::string_view name = arg.name;
    const std::optional<int> of = name.substr(0, kPrefix.size()) == kPrefix
                                      ? op.find(name.substr(kPrefix.size()))
                                      : std::nullopt;
    if (arg.is_output()) {
      OPKILN_REQUIRE(of && op.args[*of].is_tensor_input(),
                     "output %s of its backward op %s must be named grad_<input>", arg.name,
                     backward.spec->name);
      const std::vector<SizeRule>& sizes = op.args[*of].shape_rule.sizes;
      const auto is_sum = [](const SizeRule& size) { return size.is_sum; };
      OPKILN_REQUIRE(std::count_if(sizes.begin(), sizes.end(), is_sum) <= 1,
                     "%s is one tensor, so its list can have only one size with *", arg.name);
      continue;
    }
    const bool is_size = std::count(op.symbols.begin(), op.symbols.end(), name) != 0;
    OPKILN_REQUIRE((of && op.args[*of].is_output()) || op.find(name) || is_size,
                   "argument %s of its backward op %s must be named grad_<output>, or after one of "
                   "its own arguments, outputs or sizes",
                   arg.name, backward.spec->name);
  }
  return Status::success();
}

Status check_links(const Operator& op, const std::vector<Operator>& ops, BackwardOps backward_ops) {
  const auto named = [](std::string_view name) {
    return [name](const Operator& other) { return other.spec->name == name; };
  };
  OPKILN_REQUIRE(std::count_if(ops.begin(), ops.end(), named(op.spec->name)) == 1,
                 "two ops have this name");
  for (const char* name : op.spec->backward_ops) {
    const auto backward = std::find_if(ops.begin(), ops.end(), named(name));
    if (backward == ops.end() && backward_ops == BackwardOps::kMayBeAbsent) continue;
    OPKILN_REQUIRE(backward != ops.end(), "its backward op %s is not in this library", name);
    OPKILN_TRY(check_backward(op, *backward));
  }
  return Status::success();
}

Status naming(const Operator& op, const Status& status) {
  OPKILN_REQUIRE(status.ok(), "the declaration of %s is wrong: %s", op.full_name.c_str(),
                 status.message());
  return status;
}

}  // namespace

std::optional<int> Operator::find(std::string_view argument) const {
  for (size_t index = 0; index < args.size(); ++index) {
    if (args[index].name == argument) return static_cast<int>(index);
  }
  return std::nullopt;
}

Status compile_library(const detail::OpTable& table, std::vector<Operator>& ops,
                       BackwardOps backward_ops) {
  OPKILN_REQUIRE(
      table.version >= detail::kOldestTableVersion && table.version <= detail::kTableVersion,
      "this op library was built against another version of opkiln (table version %d, "
      "not %d); rebuild it",
      table.version, detail::kTableVersion);
  // A library that was built before OpSpec gained stands_for has shorter ones.
  const bool has_foreign_ops = table.version >= 4;
  const size_t spec_bytes =
      has_foreign_ops ? sizeof(detail::OpSpec) : offsetof(detail::OpSpec, stands_for);
  ops.assign(table.op_count, {});
  for (int index = 0; index < table.op_count; ++index) {
    Operator& op = ops[index];
    op.spec = reinterpret_cast<const detail::OpSpec*>(reinterpret_cast<const char*>(table.ops) +
                                                      index * spec_bytes);
    op.library = table.name;
    op.full_name = op.library + "::" + op.spec->name;
    op.out_name = op.full_name + ".out";
    OPKILN_TRY(naming(op, compile_op(op)));
    if (has_foreign_ops) OPKILN_TRY(naming(op, add_foreign_ops(op)));
  }
  for (const Operator& op : ops) OPKILN_TRY(naming(op, check_links(op, ops, backward_ops)));
  return Status::success();
}

}  // namespace opkiln::core
