#include "core/checks.h"

#include <algorithm>
#include <bitset>
#include <cinttypes>
#include <string>

namespace opkiln::core {
namespace {

constexpr int64_t kMaxElements = int64_t{1} << 48;

std::string describe(DTypes dtypes) {
  std::string text;
  for (int index = 0; index < static_cast<int>(DType::kOther); ++index) {
    const auto dtype = static_cast<DType>(index);
    if (dtypes.has(dtype)) text += (text.empty() ? "" : " or ") + std::string(name_of(dtype));
  }
  return text;
}

std::string describe(const int64_t* sizes, int count) {
  std::string text = "[";
  for (int dim = 0; dim < count; ++dim) text += (dim > 0 ? ", " : "") + std::to_string(sizes[dim]);
  return text + "]";
}

std::string describe_device(const TensorView& view) {
  const std::string name = name_of(view.device);
  return view.device == Device::kCpu ? name : name + ":" + std::to_string(view.device_index);
}

Status check_range(const Argument& arg, int64_t value) {
  if (value >= arg.min && value <= arg.max) return Status::success();
  if (arg.min == arg.max) {
    return Status::error("%s must be %" PRId64 ", got %" PRId64, arg.name, arg.min, value);
  }
  OPKILN_REQUIRE(arg.max != INT64_MAX, "%s must be at least %" PRId64 ", got %" PRId64, arg.name,
                 arg.min, value);
  return Status::error("%s must be from %" PRId64 " to %" PRId64 ", got %" PRId64, arg.name,
                       arg.min, arg.max, value);
}

Status check_dtype(const Argument& arg, DType dtype) {
  OPKILN_REQUIRE(arg.dtypes.has(dtype), "%s must be %s, got %s", arg.name,
                 describe(arg.dtypes).c_str(), name_of(dtype));
  return Status::success();
}

Status check_scalar(const Argument& arg, Frame& frame) {
  if (arg.kind == Kind::kDType) return check_dtype(arg, *frame.find<DType>(arg));
  if (arg.kind == Kind::kInt) {
    if (const auto* value = frame.find<int64_t>(arg)) return check_range(arg, *value);
  } else if (arg.kind == Kind::kIntList) {
    if (const auto* list = frame.find<IntList>(arg)) {
      for (const int64_t value : *list) OPKILN_TRY(check_range(arg, value));
    }
  }
  return Status::success();
}

// The dtype that dtype_of() refers to, or else the first one allowed.
DType declared_dtype(const Operator& op, const Argument& arg, Frame& frame) {
  if (!arg.dtype_argument) return static_cast<DType>(__builtin_ctz(arg.dtypes.mask));
  const Argument& source = op.args[*arg.dtype_argument];
  return source.is_tensor() ? frame.tensors(source).first->dtype : *frame.find<DType>(source);
}

Status check_tensor_dtype(const Operator& op, const Argument& arg, DType dtype, Frame& frame) {
  if (!arg.dtype_argument) return check_dtype(arg, dtype);
  const DType expected = declared_dtype(op, arg, frame);
  OPKILN_REQUIRE(dtype == expected, "%s must be %s like %s, got %s", arg.name, name_of(expected),
                 arg.dtype_source, name_of(dtype));
  return Status::success();
}

// The values that one call gives to the names in an op's shape rules.
class Sizes {
 public:
  explicit Sizes(const Operator& op) : op_(op) {}

  Status bind_scalars(Frame& frame) {
    for (const ScalarSymbol& scalar : op_.scalar_symbols) {
      const Argument& arg = op_.args[scalar.argument];
      if (arg.kind == Kind::kInt) {
        bind(scalar.symbol, *frame.find<int64_t>(arg));
        continue;
      }
      if (arg.is_tensor_list()) {
        bind(scalar.symbol, frame.tensors(arg).count);
        continue;
      }
      const IntList& list = *frame.find<IntList>(arg);
      OPKILN_REQUIRE(scalar.element < list.size, "%s must have at least %d values, got %d",
                     arg.name, scalar.element + 1, list.size);
      bind(scalar.symbol, list[scalar.element]);
    }
    return Status::success();
  }

  Status bind_tensor(const Argument& arg, const TensorView& view) {
    const ShapeRule& rule = arg.shape_rule;
    const int extra = extra_rank(rule, view);
    OPKILN_REQUIRE(rule.ellipsis ? extra >= 0 : extra == 0, "%s must have shape %s, got %s",
                   arg.name, arg.shape, describe(view.sizes, view.rank).c_str());
    if (rule.ellipsis && ellipsis_owner_ == nullptr) {
      ellipsis_owner_ = arg.name;
      ellipsis_ = view.sizes + *rule.ellipsis;
      ellipsis_rank_ = extra;
    }
    for (size_t index = 0; index < rule.sizes.size(); ++index) {
      const std::optional<int>& symbol = rule.sizes[index].bare_symbol;
      if (!symbol || bound_[*symbol] || rule.sizes[index].is_sum) continue;
      bind(*symbol, view.sizes[dim_of(rule, index, extra)]);
    }
    return Status::success();
  }

  // After bind_tensor() on each of the list's tensors.
  Status bind_sums(const Argument& arg, Views views) {
    const ShapeRule& rule = arg.shape_rule;
    for (size_t index = 0; index < rule.sizes.size(); ++index) {
      const SizeRule& size = rule.sizes[index];
      if (!size.is_sum || !size.bare_symbol) continue;
      int64_t sum = 0;
      for (const TensorView& view : views) {
        const int64_t part = view.sizes[dim_of(rule, index, extra_rank(rule, view))];
        OPKILN_REQUIRE(!__builtin_add_overflow(sum, part, &sum), "%s is too large", arg.name);
      }
      if (!bound_[*size.bare_symbol]) bind(*size.bare_symbol, sum);
      OPKILN_REQUIRE(sum == values_[*size.bare_symbol],
                     "the sizes %s of %s must add up to %" PRId64 ", got %" PRId64,
                     size.text.c_str(), arg.name, values_[*size.bare_symbol], sum);
    }
    return Status::success();
  }

  Status check_tensor(const Argument& arg, const TensorView& view) const {
    const ShapeRule& rule = arg.shape_rule;
    const int extra = extra_rank(rule, view);
    OPKILN_REQUIRE(
        !rule.ellipsis || (extra == ellipsis_rank_ &&
                           std::equal(ellipsis_, ellipsis_ + extra, view.sizes + *rule.ellipsis)),
        "%s must have shape %s where ... is %s as in %s, got %s", arg.name, arg.shape,
        describe(ellipsis_, ellipsis_rank_).c_str(), ellipsis_owner_,
        describe(view.sizes, view.rank).c_str());
    for (size_t index = 0; index < rule.sizes.size(); ++index) {
      if (rule.sizes[index].is_sum) continue;
      int64_t expected = 0;
      OPKILN_TRY(size_of(arg, index, expected));
      OPKILN_REQUIRE(view.sizes[dim_of(rule, index, extra)] == expected,
                     "%s must have shape %s%s, got %s", arg.name, arg.shape,
                     explain(rule.sizes[index], expected).c_str(),
                     describe(view.sizes, view.rank).c_str());
    }
    return Status::success();
  }

  Status shape_output(const Argument& arg, TensorView& view) const {
    const ShapeRule& rule = arg.shape_rule;
    const int extra = rule.ellipsis ? ellipsis_rank_ : 0;
    view.rank = static_cast<int>(rule.sizes.size()) + extra;
    OPKILN_REQUIRE(view.rank <= kMaxRank, "%s would have %d dimensions; the limit is %d", arg.name,
                   view.rank, kMaxRank);
    if (rule.ellipsis) std::copy_n(ellipsis_, extra, view.sizes + *rule.ellipsis);
    for (size_t index = 0; index < rule.sizes.size(); ++index) {
      OPKILN_TRY(size_of(arg, index, view.sizes[dim_of(rule, index, extra)]));
    }
    int64_t elements = 1;
    for (int dim = 0; dim < view.rank; ++dim) {
      const int64_t size = std::max<int64_t>(view.sizes[dim], 1);
      OPKILN_REQUIRE(!__builtin_mul_overflow(elements, size, &elements) && elements <= kMaxElements,
                     "%s would have shape %s; the limit is 2^48 elements", arg.name,
                     describe(view.sizes, view.rank).c_str());
    }
    set_contiguous_strides(view);
    return Status::success();
  }

 private:
  static int extra_rank(const ShapeRule& rule, const TensorView& view) {
    return view.rank - static_cast<int>(rule.sizes.size());
  }

  static int dim_of(const ShapeRule& rule, size_t index, int extra) {
    const auto position = static_cast<int>(index);
    return rule.ellipsis && position >= *rule.ellipsis ? position + extra : position;
  }

  static std::string explain(const SizeRule& rule, int64_t value) {
    const std::string number = std::to_string(value);
    return rule.text == number ? "" : " where " + rule.text + " is " + number;
  }

  Status size_of(const Argument& arg, size_t index, int64_t& size) const {
    const SizeRule& rule = arg.shape_rule.sizes[index];
    if (rule.bare_symbol) size = values_[*rule.bare_symbol];
    OPKILN_REQUIRE((rule.bare_symbol || evaluate(rule, values_, size)) && size >= 0,
                   "%s has no valid shape: %s is negative, too large or divides by zero", arg.name,
                   rule.text.c_str());
    return Status::success();
  }

  void bind(int symbol, int64_t value) {
    values_[symbol] = value;
    bound_.set(symbol);
  }

  const Operator& op_;
  int64_t values_[kMaxSymbols];
  std::bitset<kMaxSymbols> bound_;
  const char* ellipsis_owner_ = nullptr;
  const int64_t* ellipsis_ = nullptr;
  int ellipsis_rank_ = 0;
};

// Says which of a list's tensors an error concerns.
Status naming_item(const Argument& arg, int index, const Status& status) {
  OPKILN_REQUIRE(status.ok(), "%s, in %s[%d]", status.message(), arg.name, index);
  return Status::success();
}

Status check_same_device(const Argument& arg, const TensorView& view, const Argument& leader,
                         const TensorView& lead) {
  OPKILN_REQUIRE(view.device == lead.device && view.device_index == lead.device_index,
                 "%s must be on the same device as %s, which is %s, got %s", arg.name, leader.name,
                 describe_device(lead).c_str(), describe_device(view).c_str());
  return Status::success();
}

// The first tensor has been checked as any other argument is.
Status bind_rest_of_list(const Argument& arg, Views views, Sizes& sizes) {
  const TensorView& first = *views.first;
  for (int index = 1; index < views.count; ++index) {
    const TensorView& view = views.first[index];
    OPKILN_TRY(naming_item(arg, index, check_same_device(arg, view, arg, first)));
    OPKILN_REQUIRE(view.dtype == first.dtype, "%s must be %s, got %s, in %s[%d]", arg.name,
                   name_of(first.dtype), name_of(view.dtype), arg.name, index);
    OPKILN_TRY(naming_item(arg, index, sizes.bind_tensor(arg, view)));
  }
  return sizes.bind_sums(arg, views);
}

}  // namespace

const Argument& leading_tensor(const Operator& op) {
  return *std::find_if(op.args.begin(), op.args.end(),
                       [](const Argument& arg) { return arg.is_tensor_input() && !arg.optional; });
}

void set_contiguous_strides(TensorView& view) {
  int64_t stride = 1;
  for (int dim = view.rank - 1; dim >= 0; --dim) {
    view.strides[dim] = stride;
    stride *= std::max<int64_t>(view.sizes[dim], 1);
  }
}

Status check_inputs_and_shape_outputs(const Operator& op, Frame& frame) {
  // Scalars go first: a wrong width or version explains the wrong shapes that follow from it.
  for (const Argument& arg : op.args) {
    if (!arg.is_tensor()) OPKILN_TRY(check_scalar(arg, frame));
  }
  Sizes sizes(op);
  OPKILN_TRY(sizes.bind_scalars(frame));

  const Argument& leader = leading_tensor(op);
  const TensorView& lead = *frame.tensors(leader).first;
  for (const Argument& arg : op.args) {
    const Views views = arg.is_output() ? Views{} : frame.tensors(arg);
    if (views.count == 0) continue;
    OPKILN_TRY(check_same_device(arg, *views.first, leader, lead));
    OPKILN_TRY(check_tensor_dtype(op, arg, views.first->dtype, frame));
    OPKILN_TRY(sizes.bind_tensor(arg, *views.first));
    if (arg.is_tensor_list()) OPKILN_TRY(bind_rest_of_list(arg, views, sizes));
  }
  for (const Argument& arg : op.args) {
    const auto [view, count] = frame.tensors(arg);
    if (count == 0) continue;
    if (!arg.is_output()) {
      OPKILN_TRY(sizes.check_tensor(arg, *view));
      for (int index = 1; index < count; ++index) {
        OPKILN_TRY(naming_item(arg, index, sizes.check_tensor(arg, view[index])));
      }
      continue;
    }
    view->dtype = declared_dtype(op, arg, frame);
    view->device = lead.device;
    view->device_index = lead.device_index;
    OPKILN_TRY(sizes.shape_output(arg, *view));
  }
  return Status::success();
}

}  // namespace opkiln::core
