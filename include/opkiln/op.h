// Declares an op, once, for every runtime:
//
//   struct ScaleArgs { TensorView x; double factor; TensorView y; };
//
//   Status scale(const ScaleArgs& args, Context& context) { ... }
//
//   OPKILN_OP(scale, ScaleArgs) {
//     op.doc("Multiplies each element by a factor.");
//     op.input(&ScaleArgs::x, "x", "[...]", kFloats, "The values.");
//     op.scalar(&ScaleArgs::factor, "factor", "What to multiply by.");
//     op.output(&ScaleArgs::y, "y", "[...]", dtype_of("x"), "The products.");
//     op.kernel(Device::kCpu, scale);
//   }
//
// Arguments enter the schema in the order of these calls. Every string must be a literal.
#pragma once

#include <cstddef>
#include <cstdint>
#include <new>
#include <optional>
#include <type_traits>

#include "opkiln/context.h"
#include "opkiln/detail/op_table.h"
#include "opkiln/dtype.h"
#include "opkiln/isa.h"
#include "opkiln/macros.h"
#include "opkiln/status.h"
#include "opkiln/tensor_view.h"

namespace opkiln {

// The dtypes that a tensor may have: a set, or dtype_of() another argument.
struct DTypeRule {
  DTypes allowed;
  const char* source = nullptr;

  constexpr DTypeRule(DTypes allowed) : allowed(allowed) {}
  constexpr DTypeRule(DType only) : allowed(only) {}
};

// The dtype of an earlier tensor, or the value of an earlier dtype argument.
constexpr DTypeRule dtype_of(const char* argument) {
  DTypeRule rule{DTypes{}};
  rule.source = argument;
  return rule;
}

// Refines the argument that was just declared.
class ArgOptions {
 public:
  explicit ArgOptions(detail::ArgSpec& spec) : spec_(spec) {}

  // The default, spelled as in Python: "None", "4", "0.5", "True", "[1, 1]", "'float'".
  ArgOptions& defaults_to(const char* literal) {
    spec_.default_value = literal;
    return *this;
  }

  // The least and greatest value of an integer, or of each one in a list.
  ArgOptions& range(int64_t min, int64_t max) {
    spec_.min = min;
    spec_.max = max;
    return *this;
  }

  // This integer, or list of them, may be a size that is dynamic under export or compile.
  // Without it the value is fixed in the graph, and a call from Python is a little quicker.
  ArgOptions& symbolic() {
    spec_.symbolic = true;
    return *this;
  }

  // The kernels honour this tensor's strides. Without it they get a contiguous copy when needed.
  ArgOptions& any_strides() {
    spec_.any_strides = true;
    return *this;
  }

  // No gradient flows to this input, or from this output, and asking for one is not an error.
  ArgOptions& constant() {
    spec_.constant = true;
    return *this;
  }

  // This input is broadcast and added to `output`, as a bias is, which settles its gradient.
  ArgOptions& added_to(const char* output) {
    spec_.added_to = output;
    return *this;
  }

  // Under torch.autocast this input is cast to the lower precision, as a matrix product's is.
  ArgOptions& autocast() {
    spec_.autocast = true;
    return *this;
  }

  // Each index of this input's "..." is computed on its own, so torch.vmap can fold its batch into
  // them. Without it, vmap calls the op once for each sample.
  ArgOptions& batchable() {
    spec_.batchable = true;
    return *this;
  }

 private:
  detail::ArgSpec& spec_;
};

// Ties the members of `Args` to a schema. A member that is a std::optional may be None.
template <class Args>
class Op {
  static_assert(std::is_trivially_destructible_v<Args> && sizeof(Args) <= detail::kMaxArgsBytes,
                "an op's arguments must be a plain struct of at most 8 KB; a list is a TensorList "
                "or an IntList");

 public:
  using Kernel = Status(const Args&, Context&);

  explicit Op(detail::OpSpec& spec) : spec_(spec) {}

  void doc(const char* text) { spec_.doc = text; }

  // `shape` is a rule such as "[..., K]" or "[N, ceil_div(K, group_size)]". A new name takes the
  // size found there; "..." stands for the same leading sizes wherever it appears. Expressions
  // have + - * / (rounding down), ceil_div, min, max, integer arguments and list[index].
  //
  // Each tensor of a TensorList follows the rule, and all have one dtype. A size written "*M" may
  // differ between them, and M is its sum. len(name) is their number.
  template <class Member, class Owner>
  ArgOptions input(Member Owner::*member, const char* name, const char* shape, DTypeRule dtypes,
                   const char* doc) {
    return tensor(member, detail::Role::kInput, name, shape, dtypes, doc);
  }

  // An input that the kernel also writes. It is never copied, so without any_strides() a strided
  // tensor is an error. An op that declares no output returns an empty tensor.
  template <class Member, class Owner>
  ArgOptions mutated(Member Owner::*member, const char* name, const char* shape, DTypeRule dtypes,
                     const char* doc) {
    static_assert(std::is_same_v<Member, TensorView>,
                  "a mutated argument is one TensorView; only an input can be a list or optional");
    return tensor(member, detail::Role::kMutated, name, shape, dtypes, doc);
  }

  // Allocated by the runtime, contiguous and uninitialized. Its first size may be at_most(bound),
  // in which case the kernel calls Context::set_count.
  template <class Member, class Owner>
  ArgOptions output(Member Owner::*member, const char* name, const char* shape, DTypeRule dtype,
                    const char* doc) {
    static_assert(std::is_same_v<Member, TensorView>,
                  "an output is one TensorView; return a list's tensors stacked or concatenated");
    return tensor(member, detail::Role::kOutput, name, shape, dtype, doc);
  }

  // An int64_t, a double, a bool or an IntList.
  template <class Member, class Owner>
  ArgOptions scalar(Member Owner::*member, const char* name, const char* doc) {
    using Value = typename Unwrap<Member>::Type;
    static_assert(std::is_same_v<Value, int64_t> || std::is_same_v<Value, double> ||
                      std::is_same_v<Value, bool> || std::is_same_v<Value, IntList>,
                  "a scalar argument is an int64_t, a double, a bool or an IntList; declare "
                  "tensors with input()");
    return ArgOptions(add(member,
                          std::is_same_v<Value, int64_t>  ? detail::Kind::kInt
                          : std::is_same_v<Value, double> ? detail::Kind::kFloat
                          : std::is_same_v<Value, bool>   ? detail::Kind::kBool
                                                          : detail::Kind::kIntList,
                          name, doc));
  }

  // A string, one of `choices` ("mean|sum"). The kernel gets its position, as an enum.
  template <class Enum, class Owner>
  ArgOptions choice(Enum Owner::*member, const char* name, const char* choices, const char* doc) {
    static_assert(std::is_enum_v<Enum> && sizeof(Enum) == sizeof(int32_t),
                  "a choice is an enum the size of an int");
    detail::ArgSpec& arg = add(member, detail::Kind::kChoice, name, doc);
    arg.choices = choices;
    return ArgOptions(arg);
  }

  template <class Owner>
  ArgOptions dtype(DType Owner::*member, const char* name, DTypes allowed, const char* doc) {
    detail::ArgSpec& arg = add(member, detail::Kind::kDType, name, doc);
    arg.dtypes = allowed;
    return ArgOptions(arg);
  }

  // Rules that the declaration can't state, run on every device before the outputs exist.
  void check(Kernel* function) { spec_.check = erase(function); }

  // Names an op of this library that computes gradients. Its arguments are matched by name to
  // grad_<output> and to this op's arguments, outputs and sizes; its outputs are grad_<input>.
  // A list's gradient is one tensor: concatenated along its "*" size, or else stacked.
  void backward(const char* op_name) { spec_.backward_ops.append() = op_name; }

  // Names an op of PyTorch's that this one computes, as in "aten::cummax" or "aten::sort.stable".
  // opkiln.export then calls this op in its place, with its arguments in order. To pass them
  // otherwise, list this op's name for each, or _ to drop one: "aten::sort.stable(x, _, dim)".
  void stands_for(const char* foreign_op) { spec_.stands_for.append() = foreign_op; }

  // On the CPU, this is the reference: it runs when no SIMD version can.
  void kernel(Device device, Kernel* function) {
    spec_.kernels.append() = {device, Isa::kReference, erase(function)};
  }

  // Takes OPKILN_SIMD_VERSIONS(function).
  void kernel(const PerIsa<Kernel>& versions) {
    for (int isa = 0; isa < kLevelCount; ++isa) {
      if (versions.functions[isa] == nullptr) continue;
      spec_.kernels.append() = {Device::kCpu, static_cast<Isa>(isa),
                                erase(versions.functions[isa])};
    }
  }

 private:
  template <class T>
  struct Unwrap {
    using Type = T;
  };
  template <class T>
  struct Unwrap<std::optional<T>> {
    using Type = T;
  };

  static detail::ErasedFunction erase(Kernel* function) {
    return {reinterpret_cast<void (*)()>(function),
            [](void (*erased)(), const void* args, Context& context) {
              return reinterpret_cast<Kernel*>(erased)(*static_cast<const Args*>(args), context);
            }};
  }

  template <class Member, class Owner>
  detail::ArgSpec& add(Member Owner::*member, detail::Kind kind, const char* name,
                       const char* doc) {
    static_assert(std::is_base_of_v<Owner, Args>, "this member belongs to another op's arguments");
    const Args sample{};
    detail::ArgSpec& arg = spec_.args.append();
    arg.name = name;
    arg.doc = doc;
    arg.kind = kind;
    arg.optional = !std::is_same_v<Member, typename Unwrap<Member>::Type>;
    arg.offset = static_cast<size_t>(reinterpret_cast<const char*>(&(sample.*member)) -
                                     reinterpret_cast<const char*>(&sample));
    return arg;
  }

  template <class Member, class Owner>
  ArgOptions tensor(Member Owner::*member, detail::Role role, const char* name, const char* shape,
                    DTypeRule dtypes, const char* doc) {
    using Value = typename Unwrap<Member>::Type;
    constexpr bool kIsList = std::is_same_v<Value, TensorList>;
    static_assert(
        kIsList || std::is_same_v<Value, TensorView>,
        "a tensor is a TensorView and a list of them a TensorList; declare numbers with scalar()");
    detail::ArgSpec& arg =
        add(member, kIsList ? detail::Kind::kTensorList : detail::Kind::kTensor, name, doc);
    arg.role = role;
    arg.shape = shape;
    arg.dtypes = dtypes.allowed;
    arg.dtype_source = dtypes.source;
    return ArgOptions(arg);
  }

  detail::OpSpec& spec_;
};

namespace detail {

template <class Args>
void construct_args(void* storage) {
  new (storage) Args;
}

// The build defines OPKILN_LIBRARY as the ops' namespace. A list of that name for each library
// keeps two of them apart when one program links both.
#define OPKILN_DETAIL_BLOCKS OPKILN_DETAIL_JOIN(blocks_of_, OPKILN_LIBRARY)
extern Block* OPKILN_DETAIL_BLOCKS;

}  // namespace detail
}  // namespace opkiln

#define OPKILN_DETAIL_BLOCK(id, name, Args, declares)                              \
  static void id(::opkiln::Op<Args>& op);                                          \
  static ::opkiln::detail::Block OPKILN_DETAIL_JOIN(id, _block)(                   \
      ::opkiln::detail::OPKILN_DETAIL_BLOCKS, #name, declares,                     \
      ::opkiln::detail::construct_args<Args>, [](::opkiln::detail::OpSpec& spec) { \
        ::opkiln::Op<Args> op(spec);                                               \
        id(op);                                                                    \
      });                                                                          \
  static void id(::opkiln::Op<Args>& op)

// A symbol by which CMake's opkiln_link_ops pulls this file out of an archive.
#define OPKILN_DETAIL_ANCHOR(suffix) \
  extern "C" __attribute__((weak)) void OPKILN_DETAIL_JOIN(OPKILN_LIBRARY, suffix)() {}

// Opens the declaration of op `name`. The block that follows sees `op`, an Op<Args>.
#define OPKILN_OP(name, Args)             \
  OPKILN_DETAIL_ANCHOR(_OPKILN_OP_##name) \
  OPKILN_DETAIL_BLOCK(opkiln_declare_##name, name, Args, true)

// Adds kernels to an op that another file declares, as a .cu file does.
#define OPKILN_KERNELS(name, Args)             \
  OPKILN_DETAIL_ANCHOR(_OPKILN_KERNELS_##name) \
  OPKILN_DETAIL_BLOCK(opkiln_extend_##name, name, Args, false)
