#include "runtimes/cuda/follow_up.h"

#include <algorithm>
#include <cinttypes>

#include "core/checks.h"

namespace opkiln::cuda {

FollowUp::~FollowUp() { static_cast<void>(graph_.wait()); }

Status FollowUp::launch(const core::Operator& op, const std::vector<TensorView>& others) {
  const CurrentGpu gpu;
  OPKILN_TRY(gpu.status());
  if (landed_ == nullptr) {
    void* event = nullptr;
    OPKILN_TRY(check(driver().cuEventCreate(&event, kUntimedEvent), "make an event"));
    landed_.reset(event);
  }
  result_ = {};
  scratch_.rewind();
  TensorView result;
  OPKILN_TRY(call(op, others, result));
  const int64_t bytes = bytes_of(result);
  if (landing_.bytes < bytes) {
    OPKILN_TRY(graph_.wait());  // An earlier one may be on its way.
    OPKILN_TRY(allocate_pinned(bytes, "results", landing_));
  }
  OPKILN_TRY(graph_.transfer(landing_.data, result.data, bytes));
  OPKILN_TRY(check(driver().cuEventRecord(landed_.get(), stream()), "record an event"));
  result_ = result;
  return Status::success();
}

Status FollowUp::collect(TensorView& output) {
  OPKILN_REQUIRE(result_.data != nullptr, "no op has followed the graph");
  const CurrentGpu gpu;
  output = placed(result_, Device::kCpu, landing_.data);
  return check(driver().cuEventSynchronize(landed_.get()), "finish the GPU's work");
}

Status FollowUp::call(const core::Operator& op, const std::vector<TensorView>& others,
                      TensorView& output) {
  OPKILN_REQUIRE(!graph_.outputs().empty() && graph_.outputs()[0].rank < kMaxRank,
                 "the graph has left no result");
  std::vector<TensorView> inputs = {graph_.outputs()[0]};
  TensorView& batch = inputs[0];
  std::copy_backward(batch.sizes, batch.sizes + batch.rank, batch.sizes + batch.rank + 1);
  batch.sizes[0] = 1;
  ++batch.rank;
  core::set_contiguous_strides(batch);
  for (const TensorView& given : others) {
    OPKILN_TRY(place(inputs.emplace_back(given)));
    OPKILN_TRY(graph_.transfer(inputs.back().data, given.data, bytes_of(given)));
  }

  core::Frame frame(op);
  for (size_t index = 0; index < static_cast<size_t>(op.input_count); ++index) {
    const core::Argument& arg = op.args[index];
    if (index < inputs.size() && arg.kind == core::Kind::kTensor) {
      frame.emplace<TensorView>(arg) = inputs[index];
    } else {
      OPKILN_TRY(frame.set_default(arg));
    }
  }
  OPKILN_TRY(core::call(op, frame, *this, Isa::kReference));
  output = *frame.find<TensorView>(op.args.back());
  return Status::success();
}

Status FollowUp::place(TensorView& view) {
  view = placed(view, Device::kCuda, scratch_.take(bytes_of(view)));
  OPKILN_REQUIRE(view.data != nullptr, "out of memory for %" PRId64 " bytes on the GPU",
                 bytes_of(view));
  return Status::success();
}

}  // namespace opkiln::cuda
