#pragma once

#include <cstddef>
#include <cstring>
#include <new>
#include <optional>
#include <string_view>

#include "core/operator.h"

namespace opkiln::core {

// An op's struct of arguments, reached through its declaration instead of its type.
class Frame {
 public:
  explicit Frame(const Operator& op) {
    op.spec->construct_args(storage_);
    new (storage_ + kEmptyOutputOffset) TensorView;
  }

  // The member of `arg`, ready to be assigned. An optional one stops being None.
  template <class T>
  T& emplace(const Argument& arg) {
    return arg.optional ? member<std::optional<T>>(arg).emplace() : member<T>(arg);
  }

  // Null for None.
  template <class T>
  T* find(const Argument& arg) {
    if (!arg.optional) return &member<T>(arg);
    auto& value = member<std::optional<T>>(arg);
    return value ? &*value : nullptr;
  }

  // Refuses a value of another type than the argument's. An integer can serve as a float.
  Status set(const Argument& arg, const Scalar& value);

  // For an input that a stored program leaves out, since the op gained it later.
  Status set_default(const Argument& arg);

  Status set_choice(const Argument& arg, std::string_view name);

  // These refuse what the fixed-size members can't hold.
  Status emplace_list(const Argument& arg, size_t size, IntList*& list);
  Status emplace_tensor(const Argument& arg, int64_t rank, TensorView*& view);

  void* args() { return storage_; }

 private:
  template <class T>
  T& member(const Argument& arg) {
    return *reinterpret_cast<T*>(storage_ + arg.offset);
  }

  alignas(std::max_align_t) unsigned char storage_[kEmptyOutputOffset + sizeof(TensorView)];
};

}  // namespace opkiln::core
