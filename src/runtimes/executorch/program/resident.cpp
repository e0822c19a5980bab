#include "runtimes/executorch/program/resident.h"

#include <algorithm>

#include "core/checks.h"
#include "runtimes/executorch/adapter.h"
#include "runtimes/executorch/dtypes.h"

namespace opkiln::executorch_runtime {

Resident::Resident(cuda::GraphHost& graph) : state_(graph.state()) {
  if (graph.device() != Device::kCuda) return;
  on_gpu_ = &graph;
  follow_up_.emplace(graph);
}

Status Resident::save(int64_t snapshot, int64_t bytes) {
  OPKILN_REQUIRE(bytes > 0 && bytes <= state_.bytes, "the state is smaller than its snapshot");
  cuda::Memory& saved = snapshots_[snapshot];
  if (saved.bytes != bytes) OPKILN_TRY(cuda::allocate(device(), bytes, "a snapshot", saved));
  return copy(saved.data, state_.data, bytes);
}

Status Resident::restore(int64_t snapshot) {
  const cuda::Memory& saved = snapshots_[snapshot];
  OPKILN_REQUIRE(saved.bytes > 0, "the state has no such snapshot");
  return copy(state_.data, saved.data, saved.bytes);
}

Status Resident::copy(void* target, const void* source, int64_t bytes) {
  if (on_gpu_ != nullptr) OPKILN_TRY(on_gpu_->wait());  // A step may have been started.
  return cuda::copy(device(), target, source, bytes);
}

Resident::Holding::Holding(const Resident& resident, bool is_fed) : graph_(resident.on_gpu_) {
  if (!resident.follow_up_) return;
  graph_->set_shortcuts({true, is_fed ? &resident.follow_up_->result() : nullptr});
}

Resident::Holding::~Holding() {
  if (graph_ != nullptr) graph_->set_shortcuts({});
}

bool Resident::can_follow(const std::string& op) const {
  const core::Operator* found = registry().find(op);
  return on_gpu_ != nullptr && found != nullptr && found->output_count() == 1 &&
         core::select_kernel(*found, Device::kCuda, Isa::kReference) != nullptr;
}

Status Resident::follow(const std::string& op, const std::vector<Tensor>& others) {
  OPKILN_REQUIRE(follow_up_ && can_follow(op), "%s can't follow it on a GPU", op.c_str());
  std::vector<TensorView> views;
  for (const Tensor& tensor : others) {
    OPKILN_REQUIRE(tensor.shape.size() <= kMaxRank, "an input has too many dimensions");
    TensorView& view = views.emplace_back();
    view.data = const_cast<void*>(tensor.data);
    view.dtype = from_scalar_type(tensor.type);
    view.rank = static_cast<int32_t>(tensor.shape.size());
    std::copy(tensor.shape.begin(), tensor.shape.end(), view.sizes);
    core::set_contiguous_strides(view);
  }
  return follow_up_->launch(*registry().find(op), views);
}

Status Resident::collect(Tensor& output) {
  OPKILN_REQUIRE(follow_up_, "it is not on a GPU");
  TensorView result;
  OPKILN_TRY(follow_up_->collect(result));
  output = {to_scalar_type(result.dtype), {result.sizes, result.sizes + result.rank}, result.data};
  return Status::success();
}

}  // namespace opkiln::executorch_runtime
