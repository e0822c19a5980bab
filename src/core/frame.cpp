#include "core/frame.h"

#include <algorithm>
#include <cinttypes>

namespace opkiln::core {

Status Frame::set(const Argument& arg, const Scalar& value) {
  const auto assign = [&](auto scalar) {
    emplace<decltype(scalar)>(arg) = scalar;
    return Status::success();
  };
  if (arg.optional && std::holds_alternative<std::monostate>(value)) return Status::success();
  if (const auto* integer = std::get_if<int64_t>(&value)) {
    if (arg.kind == Kind::kInt) return assign(*integer);
    if (arg.kind == Kind::kFloat) return assign(static_cast<double>(*integer));
  } else if (const auto* real = std::get_if<double>(&value); real && arg.kind == Kind::kFloat) {
    return assign(*real);
  } else if (const auto* truth = std::get_if<bool>(&value); truth && arg.kind == Kind::kBool) {
    return assign(*truth);
  } else if (const auto* dtype = std::get_if<DType>(&value); dtype && arg.kind == Kind::kDType) {
    return assign(*dtype);
  } else if (const auto* name = std::get_if<std::string>(&value);
             name && arg.kind == Kind::kChoice) {
    return set_choice(arg, *name);
  } else if (const auto* values = std::get_if<std::vector<int64_t>>(&value);
             values && arg.kind == Kind::kIntList) {
    IntList* list = nullptr;
    OPKILN_TRY(emplace_list(arg, values->size(), list));
    std::copy(values->begin(), values->end(), list->values);
    return Status::success();
  }
  return Status::error("%s is given a value of the wrong type", arg.name);
}

Status Frame::set_default(const Argument& arg) {
  OPKILN_REQUIRE(arg.default_value != nullptr, "%s is missing, and has no default", arg.name);
  return set(arg, arg.default_scalar);
}

Status Frame::set_choice(const Argument& arg, std::string_view name) {
  const auto found = std::find(arg.choice_names.begin(), arg.choice_names.end(), name);
  OPKILN_REQUIRE(found != arg.choice_names.end(), "%s must be one of %s, got \"%.*s\"", arg.name,
                 arg.choices, static_cast<int>(std::min<size_t>(name.size(), 64)), name.data());
  const auto position = static_cast<int32_t>(found - arg.choice_names.begin());
  std::memcpy(storage_ + arg.offset, &position, sizeof(position));
  return Status::success();
}

Status Frame::emplace_list(const Argument& arg, size_t size, IntList*& list) {
  OPKILN_REQUIRE(size <= IntList::kCapacity, "%s must have at most %d values, got %zu", arg.name,
                 IntList::kCapacity, size);
  list = &emplace<IntList>(arg);
  list->size = static_cast<int32_t>(size);
  return Status::success();
}

Status Frame::emplace_tensor(const Argument& arg, int64_t rank, TensorView*& view) {
  OPKILN_REQUIRE(rank <= kMaxRank, "%s must have at most %d dimensions, got %" PRId64, arg.name,
                 kMaxRank, rank);
  TensorList* list = arg.is_tensor_list() ? find<TensorList>(arg) : nullptr;
  view = list != nullptr ? &list->tensors[list->size++] : &emplace<TensorView>(arg);
  view->rank = static_cast<int32_t>(rank);
  return Status::success();
}

// An empty list would leave the sizes in its shape unknown.
Status Frame::emplace_tensor_list(const Argument& arg, size_t size) {
  OPKILN_REQUIRE(size >= 1 && size <= TensorList::kCapacity,
                 "%s must have from 1 to %d tensors, got %zu", arg.name, TensorList::kCapacity,
                 size);
  emplace<TensorList>(arg) = {lists_.emplace_back(size).data(), 0};
  return Status::success();
}

}  // namespace opkiln::core
