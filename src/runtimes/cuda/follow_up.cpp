#include "runtimes/cuda/follow_up.h"

#include <algorithm>
#include <cinttypes>

#include "core/checks.h"

namespace opkiln::cuda {

Status FollowUp::call(const core::Operator& op, const std::vector<TensorView>& others,
                      TensorView& output) {
  const CurrentGpu gpu;
  OPKILN_TRY(gpu.status());
  const Status status = launch(op, others, output);
  const Status finished = graph_.wait();
  scratch_.rewind();
  scratch_.trim();
  return status.ok() ? finished : status;
}

Status FollowUp::launch(const core::Operator& op, const std::vector<TensorView>& others,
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

  const TensorView& result = *frame.find<TensorView>(op.args.back());
  const int64_t bytes = bytes_of(result);
  if (landing_.bytes < bytes) OPKILN_TRY(allocate_pinned(bytes, "results", landing_));
  output = placed(result, Device::kCpu, landing_.data);
  return graph_.transfer(landing_.data, result.data, bytes);
}

Status FollowUp::place(TensorView& view) {
  view = placed(view, Device::kCuda, scratch_.take(bytes_of(view)));
  OPKILN_REQUIRE(view.data != nullptr, "out of memory for %" PRId64 " bytes on the GPU",
                 bytes_of(view));
  return Status::success();
}

}  // namespace opkiln::cuda
