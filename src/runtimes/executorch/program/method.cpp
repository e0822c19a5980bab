#include "runtimes/executorch/program/method.h"

#include <executorch/runtime/core/exec_aten/util/dim_order_util.h>
#include <executorch/runtime/core/exec_aten/util/scalar_type_util.h>
#include <executorch/runtime/core/exec_aten/util/tensor_dimension_limit.h>

#include <algorithm>
#include <cstring>

namespace opkiln::executorch_runtime {
namespace {

namespace et = ::executorch::runtime;
namespace aten = ::executorch::aten;

std::vector<et::Span<uint8_t>> spans_of(const Method::Arenas& arenas) {
  std::vector<et::Span<uint8_t>> spans;
  for (const auto& arena : arenas) spans.emplace_back(arena->data(), arena->size());
  return spans;
}

// A list has no Value, and becomes none.
Value as_value(const et::EValue& value) {
  if (value.isInt()) return value.toInt();
  if (value.isDouble()) return value.toDouble();
  if (value.isBool()) return value.toBool();
  if (value.isString()) return value.toString();
  if (!value.isTensor()) return {};
  const aten::Tensor& tensor = value.toTensor();
  return Tensor{tensor.scalar_type(),
                {tensor.sizes().begin(), tensor.sizes().end()},
                tensor.const_data_ptr()};
}

enum class Direction : uint8_t { kToStrided, kToContiguous };

std::vector<char> reorder(const Tensor& tensor, const aten::StridesType* strides,
                          Direction direction) {
  const size_t element = et::elementSize(tensor.type);
  const int64_t count = tensor.numel();
  std::vector<char> copy(count * element);
  for (int64_t contiguous = 0; contiguous < count; ++contiguous) {
    int64_t strided = 0;
    int64_t rest = contiguous;
    for (size_t dim = tensor.shape.size(); dim-- > 0; rest /= tensor.shape[dim]) {
      strided += rest % tensor.shape[dim] * strides[dim];
    }
    const bool to_strided = direction == Direction::kToStrided;
    std::memcpy(
        &copy[(to_strided ? strided : contiguous) * element],
        static_cast<const char*>(tensor.data) + (to_strided ? contiguous : strided) * element,
        element);
  }
  return copy;
}

}  // namespace

Method::Method(const et::MethodMeta& meta, Arenas arenas, ScratchAllocator& scratch)
    : meta_(meta),
      arenas_(std::move(arenas)),
      spans_(spans_of(arenas_)),
      planned_({spans_.data(), spans_.size()}),
      memory_(&tables_, &planned_, &scratch) {}

et::Error Method::load(const et::Program& program, et::EventTracer* tracer) {
  auto method = program.load_method(meta_.name(), &memory_, tracer);
  if (!method.ok()) return method.error();
  method_.emplace(std::move(*method));
  for (size_t index = 0; index < method_->outputs_size(); ++index) {
    const et::EValue& output = method_->get_output(index);
    if (!output.isTensor() || output.toTensor().const_data_ptr() != nullptr) continue;
    const Pages& pages = unplanned_outputs_.emplace_back(output.toTensor().nbytes());
    output.toTensor().unsafeGetTensorImpl()->set_data(pages.data());
  }
  return et::Error::Ok;
}

std::vector<Value> Method::inputs() const {
  std::vector<Value> inputs;
  for (size_t index = 0; index < method_->inputs_size(); ++index) {
    // Nothing else gives the numbers that export baked in.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    inputs.push_back(as_value(method_->get_input(index)));
#pragma GCC diagnostic pop
  }
  return inputs;
}

std::vector<Value> Method::outputs() {
  std::vector<Value> outputs;
  for (size_t index = 0; index < method_->outputs_size(); ++index) {
    const et::EValue& output = method_->get_output(index);
    auto* tensor = std::get_if<Tensor>(&outputs.emplace_back(as_value(output)));
    if (tensor == nullptr) continue;
    const auto order = output.toTensor().dim_order();
    if (std::is_sorted(order.begin(), order.end())) continue;
    const auto* strides = output.toTensor().strides().data();
    tensor->data = copies_.emplace_back(reorder(*tensor, strides, Direction::kToContiguous)).data();
  }
  return outputs;
}

et::Error Method::run(const std::vector<Value>& inputs) {
  copies_.clear();
  for (size_t index = 0; index < inputs.size(); ++index) {
    ET_CHECK_OK_OR_RETURN_ERROR(set_input(index, inputs[index]));
  }
  return method_->execute();
}

et::Error Method::set_input(size_t index, const Value& input) {
  const auto set = [&](const et::EValue& value) { return method_->set_input(value, index); };
  if (const auto* number = std::get_if<int64_t>(&input)) return set(*number);
  if (const auto* number = std::get_if<double>(&input)) return set(*number);
  if (const auto* flag = std::get_if<bool>(&input)) return set(*flag);
  if (const auto* text = std::get_if<std::string_view>(&input)) {
    aten::ArrayRef<char> letters(text->data(), text->size());
    return set(&letters);
  }
  const auto* tensor = std::get_if<Tensor>(&input);
  if (tensor == nullptr) return set({});

  const size_t rank = tensor->shape.size();
  aten::SizesType sizes[et::kTensorDimensionLimit] = {};
  aten::DimOrderType order[et::kTensorDimensionLimit] = {};
  aten::StridesType strides[et::kTensorDimensionLimit] = {};
  std::copy_n(tensor->shape.begin(), rank, sizes);
  std::copy_n(meta_.input_tensor_meta(index)->dim_order().begin(), rank, order);
  et::dim_order_to_stride_nocheck(sizes, order, rank, strides);
  const void* data = tensor->data;
  if (!std::is_sorted(order, order + rank)) {
    data = copies_.emplace_back(reorder(*tensor, strides, Direction::kToStrided)).data();
  }
  // ExecuTorch wants an address even for an empty tensor.
  aten::TensorImpl view(tensor->type, static_cast<ssize_t>(rank), sizes,
                        data != nullptr ? const_cast<void*>(data) : this, order, strides);
  return set(aten::Tensor(&view));
}

}  // namespace opkiln::executorch_runtime
