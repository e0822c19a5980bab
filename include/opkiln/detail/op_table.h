// The table that an op library hands to a runtime adapter. It is plain data, so an op library
// links neither a framework nor opkiln. Private: write ops with opkiln/op.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "opkiln/context.h"
#include "opkiln/dtype.h"
#include "opkiln/isa.h"
#include "opkiln/status.h"
#include "opkiln/tensor_view.h"

namespace opkiln::detail {

// Goes up when a library needs more of a runtime: a new Kind, or more at the end of Context or
// OpSpec.
inline constexpr int32_t kTableVersion = 4;
// Goes up to it with any other change to these structs, TensorView, Status or Context.
inline constexpr int32_t kOldestTableVersion = 2;

inline constexpr int kMaxArgs = 32;
inline constexpr int kMaxKernels = 16;
inline constexpr int kMaxBackwardOps = 8;
inline constexpr int kMaxForeignOps = 8;
inline constexpr size_t kMaxArgsBytes = 8192;

enum class Kind : int32_t { kTensor, kInt, kFloat, kBool, kChoice, kIntList, kDType, kTensorList };
enum class Role : int32_t { kInput, kMutated, kOutput };

struct ArgSpec {
  ArgSpec() : symbolic(false), autocast(false), batchable(false) {}

  const char* name = nullptr;
  const char* doc = nullptr;
  const char* shape = nullptr;
  const char* dtype_source = nullptr;  // The argument whose dtype this one has.
  const char* choices = nullptr;       // Separated by '|'.
  const char* default_value = nullptr;
  const char* added_to = nullptr;
  Kind kind = Kind::kTensor;
  Role role = Role::kInput;
  bool optional = false;
  bool any_strides = false;
  bool constant = false;
  // These share a byte, so that a table of the oldest version reads the same.
  bool symbolic : 1;
  bool autocast : 1;
  bool batchable : 1;
  DTypes dtypes;
  int64_t min = INT64_MIN;
  int64_t max = INT64_MAX;
  size_t offset = 0;  // Of its member in the op's struct of arguments.
};

// A function of the op's struct of arguments, with that type erased.
struct ErasedFunction {
  void (*function)() = nullptr;
  Status (*invoke)(void (*function)(), const void* args, Context& context) = nullptr;

  Status operator()(const void* args, Context& context) const {
    return invoke(function, args, context);
  }
};

struct KernelSpec {
  Device device = Device::kCpu;
  Isa isa = Isa::kReference;
  ErasedFunction run;
};

// Counts past its capacity, so that registration can report the overflow.
template <class T, int Capacity>
struct FixedList {
  int size = 0;
  T items[Capacity + 1] = {};

  T& append() { return items[size++ < Capacity ? size - 1 : Capacity]; }
  bool overflowed() const { return size > Capacity; }
  const T* begin() const { return items; }
  const T* end() const { return items + (overflowed() ? Capacity : size); }
};

struct OpSpec {
  const char* name = nullptr;
  const char* doc = nullptr;
  const char* mistake = nullptr;  // One that was found while the table was being built.
  void (*construct_args)(void* storage) = nullptr;
  ErasedFunction check;
  FixedList<ArgSpec, kMaxArgs> args;
  FixedList<KernelSpec, kMaxKernels> kernels;
  FixedList<const char*, kMaxBackwardOps> backward_ops;
  FixedList<const char*, kMaxForeignOps> stands_for;  // From version 4.
};

struct OpTable {
  int32_t version;
  const char* name;  // The namespace of its ops.
  const OpSpec* ops;
  int32_t op_count;
};

// One OPKILN_OP or OPKILN_KERNELS block, linked into its library's list as the library loads.
struct Block {
  Block(Block*& head, const char* op_name, bool declares, void (*construct_args)(void*),
        void (*fill)(OpSpec&)) noexcept
      : next(head),
        op_name(op_name),
        declares(declares),
        construct_args(construct_args),
        fill(fill) {
    head = this;
  }

  const Block* next;
  const char* op_name;
  bool declares;
  void (*construct_args)(void*);  // Also tells one struct of arguments from another.
  void (*fill)(OpSpec&);
};

}  // namespace opkiln::detail
