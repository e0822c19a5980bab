#include "runtimes/metal/offload.h"

#include <cstdlib>
#include <cstring>

namespace opkiln::metal {
namespace {

constexpr const char* kThresholdVariable = "OPKILN_METAL_MIN_WORK";

// An estimate, not a measurement: a CPU that multiplies 2e11 times a second gets this far in the
// half millisecond that mapping the pages, submitting and waiting are assumed to take.
constexpr double kDefaultThreshold = 1e8;

// Negative if the variable is malformed.
double threshold() {
  static const double operations = [] {
    const char* text = std::getenv(kThresholdVariable);
    if (text == nullptr || *text == '\0') return kDefaultThreshold;
    char* end = nullptr;
    const double value = std::strtod(text, &end);
    return *end == '\0' && value >= 0 ? value : -1;
  }();
  return operations;
}

}  // namespace

Status Offload::run(const core::Operator& op, core::Frame& frame,
                    const opkiln::detail::KernelSpec& on_cpu) {
  if (const auto* on_gpu = find_kernel(op, frame)) {
    const Status status = on_gpu->run(frame.args(), context_);
    if (!declined_) return status.ok() ? commands_.submit() : status;
  }
  return on_cpu.run(frame.args(), context_);
}

Status Offload::expect_work(double operations) {
  OPKILN_REQUIRE(threshold() >= 0, "%s must be a number of at least 0, got \"%s\"",
                 kThresholdVariable, std::getenv(kThresholdVariable));
  // Once a shader is launched, a mutated argument may have changed.
  declined_ = !started_ && operations < threshold();
  OPKILN_REQUIRE(!declined_, "too small for the GPU");
  return Status::success();
}

Status Offload::allocate(TensorView& view) {
  char* bytes = nullptr;
  OPKILN_TRY(context_.scratch(bytes, view.numel() * size_of(view.dtype)));
  view.data = bytes;
  return Status::success();
}

Status Offload::dispatch(const detail::Dispatch& dispatch) {
  started_ = true;
  return commands_.add(dispatch);
}

Status Offload::read(const TensorView& view, void* values) {
  OPKILN_TRY(commands_.submit());
  std::memcpy(values, view.data, size_of(view.dtype));
  return Status::success();
}

}  // namespace opkiln::metal
