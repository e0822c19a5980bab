#include "on_emulator.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <cstring>
#include <vector>

#include "runtimes/metal/pipeline_cache.h"
#include "support/other_device.h"

namespace opkiln::testing {
namespace {

class EmulatorEncoder final : public metal::Encoder {
 public:
  explicit EmulatorEncoder(emulator::Order order) : order_(order) {}

  Status allocate(TensorView& view) override {
    view.data = scratch_.emplace_back(view.dtype, std::vector{view.numel()}).view.data;
    return Status::success();
  }

  Status dispatch(const metal::detail::Dispatch& dispatch) override {
    static metal::PipelineCache<const emulator::Kernel*, const emulator::Kernel*> pipelines(
        emulator::compile, emulator::link);
    const emulator::Kernel* kernel = nullptr;
    OPKILN_TRY(pipelines.find(dispatch, kernel));
    std::vector<metal::Argument> arguments(dispatch.arguments);
    std::vector<emulator::Buffer> buffers;
    buffers.reserve(arguments.size());
    for (metal::Argument& argument : arguments) {
      buffers.push_back(argument.tensor != nullptr
                            ? emulator::buffer_of(*argument.tensor)
                            : emulator::Buffer{&argument.bits, sizeof(argument.bits), true});
    }
    return emulator::dispatch(*kernel, dispatch.grid, buffers, order_);
  }

  Status read(const TensorView& view, void* values) override {
    std::memcpy(values, view.data, size_of(view.dtype));
    return Status::success();
  }

 private:
  emulator::Order order_;
  std::vector<Tensor> scratch_;
};

bool has_float64(const Arguments& arguments) {
  for (const auto& [key, value] : arguments) {
    const auto* tensor = std::get_if<Tensor>(&value);
    if (tensor != nullptr && tensor->view.dtype == DType::kFloat64) return true;
  }
  return false;
}

// A GPU may leave activations in float where it is allowed to round them, and Metal does.
Arguments without_optional_rounding(Arguments arguments) {
  const auto mode = arguments.find("activations");
  if (mode != arguments.end() && std::get<std::string>(mode->second) == "int8") {
    mode->second = std::string("float");
  }
  return arguments;
}

[[maybe_unused]] const bool kReplacesTheCpu =
    std::getenv("OPKILN_TEST_METAL") != nullptr &&
    (compare_other_device = expect_metal_matches_reference) != nullptr;

}  // namespace

Result run_on_metal(const std::string& name, const Arguments& arguments, emulator::Order order) {
  EmulatorEncoder encoder(order);
  return run_on_copies(name, arguments, &encoder);
}

void expect_metal_matches_reference(const std::string& name, const Arguments& arguments,
                                    double absolute) {
  if (has_float64(arguments)) return;
  const Result forward = run_on_metal(name, arguments, emulator::Order::kForward);
  // test_pytorch_host.py says which ops may have none.
  if (forward.error.find("has no mps kernel") != std::string::npos) return;
  const Result reference = run_on_copies(name, without_optional_rounding(arguments), nullptr);
  const Result backward = run_on_metal(name, arguments, emulator::Order::kBackward);
  ASSERT_EQ(reference.error + forward.error + backward.error, "");
  for (size_t output = 0; output < reference.outputs.size(); ++output) {
    SCOPED_TRACE(name + " on Metal, output " + std::to_string(output));
    expect_close(forward[output], reference[output], absolute);
    EXPECT_TRUE(backward[output].same_bits(forward[output])) << "in the other order of threads";
  }
}

}  // namespace opkiln::testing
