#pragma once

#include <array>
#include <vector>

#include "core/call.h"
#include "runtimes/torch/mps.h"
#include "runtimes/torch/resources.h"
#include "runtimes/torch/tensors.h"

namespace opkiln::torch_runtime {

// Serves one op's call, and owns that call's tensors.
class TorchHost final : public Lending<core::Host> {
 public:
  explicit TorchHost(const core::Operator& op) : op_(op) {}

  Tensor& tensor(int index) { return tensors_[index]; }

  // Owns a list's tensor, or a copy, until the call ends.
  AtenTensorHandle keep(Tensor tensor) { return kept_.emplace_back(std::move(tensor)).get(); }

  metal::Encoder* metal_encoder() override { return mps_.if_available(); }
  Status allocate_output(int index, TensorView& view) override;
  Status shrink_output(int index, const TensorView& view) override;
  Status make_contiguous(int index, TensorView& view) override;

 private:
  const core::Operator& op_;
  std::array<Tensor, detail::kMaxArgs> tensors_;
  std::vector<Tensor> kept_;
  MpsEncoder mps_;
};

}  // namespace opkiln::torch_runtime
