#pragma once

#include "core/call.h"
#include "opkiln/metal.h"
#include "runtimes/metal/command_list.h"

namespace opkiln::metal {

// Runs one call's Metal kernel on tensors in the CPU's memory, for a runtime that knows no GPU.
// Launches are only recorded, then submitted together, so an op waits once.
class Offload final : public Encoder {
 public:
  explicit Offload(Context& context) : context_(context) {}

  // Runs `on_cpu` instead if the op has no Metal kernel, has float64 or is too small.
  Status run(const core::Operator& op, core::Frame& frame,
             const opkiln::detail::KernelSpec& on_cpu);

  Status expect_work(double operations) override;
  Status allocate(TensorView& view) override;
  Status dispatch(const detail::Dispatch& dispatch) override;
  Status read(const TensorView& view, void* values) override;

 private:
  Context& context_;
  bool declined_ = false;
  bool started_ = false;
  CommandList commands_;
};

}  // namespace opkiln::metal
