#pragma once

#include <cstddef>
#include <cstring>
#include <new>
#include <optional>
#include <string_view>
#include <vector>

#include "core/operator.h"

namespace opkiln::core {

// The tensors of one argument.
struct Views {
  TensorView* first = nullptr;
  int count = 0;

  TensorView* begin() const { return first; }
  TensorView* end() const { return first + count; }
};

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

  // One for a tensor, all of a list's, and none for None or a scalar.
  Views tensors(const Argument& arg) {
    if (arg.kind == Kind::kTensor) {
      TensorView* view = find<TensorView>(arg);
      return {view, view != nullptr ? 1 : 0};
    }
    const TensorList* list = arg.is_tensor_list() ? find<TensorList>(arg) : nullptr;
    return list != nullptr ? Views{list->tensors, list->size} : Views{};
  }

  // Refuses a value of another type than the argument's. An integer can serve as a float.
  Status set(const Argument& arg, const Scalar& value);

  // For an input that a stored program leaves out, since the op gained it later.
  Status set_default(const Argument& arg);

  Status set_choice(const Argument& arg, std::string_view name);

  // These refuse what the fixed-size members can't hold.
  Status emplace_list(const Argument& arg, size_t size, IntList*& list);
  Status emplace_tensor(const Argument& arg, int64_t rank, TensorView*& view);

  // Makes room for a list, to which each emplace_tensor() then appends.
  Status emplace_tensor_list(const Argument& arg, size_t size);

  void* args() { return storage_; }

 private:
  template <class T>
  T& member(const Argument& arg) {
    return *reinterpret_cast<T*>(storage_ + arg.offset);
  }

  std::vector<std::vector<TensorView>> lists_;
  alignas(std::max_align_t) unsigned char storage_[kEmptyOutputOffset + sizeof(TensorView)];
};

}  // namespace opkiln::core
