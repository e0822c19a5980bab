#include "graph/executor.h"

#include <algorithm>
#include <cinttypes>

namespace opkiln::graph {
namespace {

Status naming(const core::Operator& op, const Status& status) {
  OPKILN_REQUIRE(status.ok(), "%s: %s", op.full_name.c_str(), status.message());
  return status;
}

}  // namespace

Status Host::allocate_output(int index, TensorView& view) {
  const int result = index - op_->input_count;
  const int64_t bytes = view.numel() * size_of(view.dtype);
  OPKILN_REQUIRE(bytes <= most_bytes_[result],
                 "%s needs %" PRId64 " bytes, but the graph was recorded for %" PRId64,
                 op_->args[index].name, bytes, most_bytes_[result]);
  view.data = arena_ + offsets_[result];
  return Status::success();
}

Status Executor::load(Graph graph, const FindOp& find_op) {
  graph_ = std::move(graph);
  plan_ = plan_memory(graph_);
  values_.assign(graph_.most_bytes.size(), TensorView{});
  is_bound_.assign(graph_.bound_count, false);
  ops_.clear();
  for (const Call& call : graph_.calls) {
    const core::Operator* op = ops_.emplace_back(find_op(call.op));
    OPKILN_REQUIRE(op != nullptr, "the graph calls %.200s, which is not registered",
                   call.op.c_str());
    OPKILN_REQUIRE(
        call.operands.size() <= static_cast<size_t>(op->input_count) &&
            call.end_result - call.first_result == static_cast<size_t>(op->output_count()),
        "the graph was recorded with another version of %s", op->full_name.c_str());
    core::Frame frame(*op);
    OPKILN_TRY(naming(*op, set_inputs(call, *op, frame)));
  }
  return Status::success();
}

Status Executor::bind(Value value, const TensorView& tensor) {
  OPKILN_REQUIRE(value.number < graph_.bound_count, "the graph has %zu values to bind, not %zu",
                 graph_.bound_count, value.number + 1);
  OPKILN_REQUIRE(tensor.is_contiguous(), "value %zu of the graph must be contiguous", value.number);
  values_[value.number] = tensor;
  is_bound_[value.number] = true;
  return Status::success();
}

Status Executor::run(Host& host, void* arena, Isa isa) {
  const auto unbound = std::find(is_bound_.begin(), is_bound_.end(), false);
  OPKILN_REQUIRE(unbound == is_bound_.end(), "value %td of the graph is not bound",
                 unbound - is_bound_.begin());
  host.arena_ = static_cast<char*>(arena);
  for (size_t index = 0; index < ops_.size(); ++index) {
    const Status status = run_call(graph_.calls[index], *ops_[index], host, isa);
    host.release_scratch();
    if (!status.ok()) return naming(*ops_[index], status);
  }
  return Status::success();
}

Status Executor::set_inputs(const Call& call, const core::Operator& op, core::Frame& frame) const {
  for (size_t index = 0; index < static_cast<size_t>(op.input_count); ++index) {
    const core::Argument& arg = op.args[index];
    if (index >= call.operands.size()) {
      OPKILN_TRY(frame.set_default(arg));
    } else if (const auto* value = std::get_if<Value>(&call.operands[index])) {
      OPKILN_REQUIRE(arg.kind == core::Kind::kTensor, "%s is given a tensor", arg.name);
      frame.emplace<TensorView>(arg) = values_[value->number];
    } else if (const auto* list = std::get_if<std::vector<Value>>(&call.operands[index])) {
      OPKILN_REQUIRE(arg.is_tensor_list(), "%s is given a list of tensors", arg.name);
      OPKILN_TRY(frame.emplace_tensor_list(arg, list->size()));
      for (const Value item : *list) {
        TensorView* view = nullptr;
        OPKILN_TRY(frame.emplace_tensor(arg, 0, view));
        *view = values_[item.number];
      }
    } else {
      OPKILN_TRY(frame.set(arg, std::get<core::Scalar>(call.operands[index])));
    }
  }
  return Status::success();
}

Status Executor::run_call(const Call& call, const core::Operator& op, Host& host, Isa isa) {
  core::Frame frame(op);
  OPKILN_TRY(set_inputs(call, op, frame));
  host.op_ = &op;
  host.offsets_ = &plan_.offsets[call.first_result];
  host.most_bytes_ = &graph_.most_bytes[call.first_result];
  host.set_count(-1);
  OPKILN_TRY(host.call(op, frame, isa));
  for (int output = 0; output < op.output_count(); ++output) {
    values_[call.first_result + output] = *frame.find<TensorView>(op.args[op.input_count + output]);
  }
  return Status::success();
}

}  // namespace opkiln::graph
