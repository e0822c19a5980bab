#include "core/describe.h"

#include <algorithm>
#include <cstdio>
#include <initializer_list>
#include <utility>

#include "core/call.h"

namespace opkiln::core {
namespace {

using Texts = std::vector<std::string>;

std::string join(const Texts& parts) {
  std::string text;
  for (const std::string& part : parts) text += (text.empty() ? "" : ", ") + part;
  return text;
}

template <class Items, class Format>
Texts each(const Items& items, const Format& format) {
  Texts texts;
  for (const auto& item : items) texts.push_back(format(item));
  return texts;
}

const char* name_of(Kind kind) {
  constexpr const char* kNames[] = {"Tensor", "int",   "float",      "bool",
                                    "str",    "int[]", "ScalarType", "Tensor[]"};
  return kNames[static_cast<int>(kind)];
}

std::string schema_type(const Operator& op, const Argument& arg) {
  std::string type = name_of(arg.kind);
  if (arg.symbolic) type.replace(0, 3, "SymInt");
  if (arg.role != Role::kInput) {
    const auto written_before = std::count_if(
        op.args.data(), &arg, [](const Argument& other) { return other.role != Role::kInput; });
    type += {'(', static_cast<char>('a' + written_before), '!', ')'};
  }
  return arg.optional ? type + "?" : type;
}

Texts parameters(const Operator& op, bool outputs) {
  Texts texts;
  for (const Argument& arg : op.args) {
    if (arg.is_output() != outputs) continue;
    // Tools expect a lone output to be called `out`.
    const char* name = outputs && op.output_count() == 1 ? "out" : arg.name;
    texts.push_back(schema_type(op, arg) + " " + name);
    if (arg.default_value != nullptr) texts.back() += std::string("=") + arg.default_value;
  }
  return texts;
}

std::string returns(const Texts& types) {
  return types.size() == 1 ? " -> " + types[0] : " -> (" + join(types) + ")";
}

std::string quote(const char* text) {
  if (text == nullptr) return "null";
  std::string quoted = "\"";
  for (; *text != '\0'; ++text) {
    const auto c = static_cast<unsigned char>(*text);
    char escaped[8] = {*text};
    if (c < 0x20 || c == '"' || c == '\\') std::snprintf(escaped, sizeof(escaped), "\\u%04x", c);
    quoted += escaped;
  }
  return quoted + "\"";
}

std::string quote_string(const std::string& text) { return quote(text.c_str()); }
std::string boolean(bool value) { return value ? "true" : "false"; }
std::string array(const Texts& items) { return "[" + join(items) + "]"; }

std::string object(std::initializer_list<std::pair<const char*, std::string>> fields) {
  const auto format = [](const auto& field) { return quote(field.first) + ": " + field.second; };
  return "{" + join(each(fields, format)) + "}";
}

std::string describe_size(const Operator& op, const SizeRule& size) {
  const auto format = [&](const Term& term) {
    if (term.code == Term::Code::kNumber) return std::to_string(term.value);
    if (term.code == Term::Code::kSymbol) return quote_string(op.symbols[term.value]);
    return array({quote(name_of(term.code))});
  };
  return object({{"text", quote_string(size.text)},
                 {"terms", array(each(size.terms, format))},
                 {"is_bound", boolean(size.is_bound)},
                 {"is_sum", boolean(size.is_sum)}});
}

std::string describe_argument(const Operator& op, const Argument& arg) {
  constexpr const char* kRoles[] = {"input", "mutated", "output"};
  Texts dtypes;
  for (int index = 0; index < static_cast<int>(DType::kOther); ++index) {
    const auto dtype = static_cast<DType>(index);
    if (arg.dtypes.has(dtype)) dtypes.push_back(quote(opkiln::name_of(dtype)));
  }
  const ShapeRule& rule = arg.shape_rule;
  const auto format_size = [&](const SizeRule& size) { return describe_size(op, size); };
  return object({{"name", quote(arg.name)},
                 {"doc", quote(arg.doc)},
                 {"kind", quote(name_of(arg.kind))},
                 {"role", quote(kRoles[static_cast<int>(arg.role)])},
                 {"optional", boolean(arg.optional)},
                 {"default", quote(arg.default_value)},
                 {"shape", quote(arg.shape)},
                 {"ellipsis", rule.ellipsis ? std::to_string(*rule.ellipsis) : "null"},
                 {"sizes", array(each(rule.sizes, format_size))},
                 {"dtypes", array(dtypes)},
                 {"dtype_source", quote(arg.dtype_source)},
                 {"choices", array(each(arg.choice_names, quote_string))},
                 {"minimum", arg.min == INT64_MIN ? "null" : std::to_string(arg.min)},
                 {"maximum", arg.max == INT64_MAX ? "null" : std::to_string(arg.max)},
                 {"any_strides", boolean(arg.any_strides)},
                 {"constant", boolean(arg.constant)},
                 {"autocast", boolean(arg.autocast)},
                 {"batchable", boolean(arg.batchable)},
                 {"added_to", quote(arg.added_to)}});
}

std::string describe_foreign_op(const ForeignOp& foreign) {
  return object({{"name", quote_string(foreign.name)},
                 {"inputs", array(each(foreign.inputs, quote_string))}});
}

std::string describe_op(const Operator& op, Isa isa) {
  Texts devices;
  for (const Device device : {Device::kCpu, Device::kCuda, Device::kMetal}) {
    if (select_kernel(op, device, isa) != nullptr)
      devices.push_back(quote(opkiln::name_of(device)));
  }
  Texts cpu_kernels;
  Texts absent_cpu_kernels;
  for (const detail::KernelSpec& kernel : op.spec->kernels) {
    if (kernel.device != Device::kCpu) continue;
    Texts& names = kernel.isa <= level_of(isa) ? cpu_kernels : absent_cpu_kernels;
    names.push_back(quote(opkiln::name_of(kernel.isa)));
    // A kernel may take another path with the level's further instructions.
    if (kernel.isa != isa && kernel.isa == level_of(isa))
      names.push_back(quote(opkiln::name_of(isa)));
  }
  const auto format_argument = [&](const Argument& arg) { return describe_argument(op, arg); };
  return object(
      {{"library", quote_string(op.library)},
       {"name", quote(op.spec->name)},
       {"doc", quote(op.spec->doc)},
       {"args", array(each(op.args, format_argument))},
       {"backward_ops", array(each(op.spec->backward_ops, quote))},
       {"stands_for", array(each(op.stands_for, describe_foreign_op))},
       {"devices", array(devices)},
       {"cpu_kernels", array(cpu_kernels)},
       {"absent_cpu_kernels", array(absent_cpu_kernels)},
       {"cpu_kernel", quote(opkiln::name_of(select_kernel(op, Device::kCpu, isa)->isa))}});
}

}  // namespace

std::string functional_schema(const Operator& op) {
  return op.spec->name + ("(" + join(parameters(op, false)) + ")") +
         returns(Texts(op.output_count(), "Tensor"));
}

std::string out_schema(const Operator& op) {
  Texts types;
  for (const Argument& arg : op.args) {
    if (arg.is_output()) types.push_back(schema_type(op, arg));
  }
  const std::string outputs = ", *, " + join(parameters(op, true));
  return op.spec->name + (".out(" + join(parameters(op, false)) + outputs + ")") + returns(types);
}

std::string describe(const std::vector<const Operator*>& ops, Isa isa) {
  return array(each(ops, [&](const Operator* op) { return describe_op(*op, isa); }));
}

}  // namespace opkiln::core
