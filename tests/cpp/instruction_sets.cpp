// One test for each instruction set, so that a level which this processor lacks shows as skipped.
#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "core/call.h"
#include "opkiln/executorch.h"
#include "support/harness.h"

namespace opkiln {
namespace {

std::vector<core::Operator> built_in_ops() {
  std::vector<core::Operator> ops;
  EXPECT_STREQ(core::compile_library(*opkiln_ops_opkiln(), ops).message(), "");
  return ops;
}

bool has_kernel_for(const core::Operator& op, Isa isa) {
  return std::any_of(op.spec->kernels.begin(), op.spec->kernels.end(), [&](const auto& kernel) {
    return kernel.device == Device::kCpu && kernel.isa == level_of(isa);
  });
}

std::vector<Isa> compiled_levels() {
  const std::vector<core::Operator> ops = built_in_ops();
  std::vector<Isa> levels;
  for (int index = 0; index < kIsaCount; ++index) {
    const auto uses = [&](const core::Operator& op) { return has_kernel_for(op, Isa{index}); };
    if (std::any_of(ops.begin(), ops.end(), uses)) levels.push_back(Isa{index});
  }
  return levels;
}

class InstructionSet : public ::testing::TestWithParam<Isa> {};

TEST_P(InstructionSet, TheOtherTestsRunItsKernels) {
  const std::vector<Isa> tested = testing::available_isas();
  if (std::count(tested.begin(), tested.end(), GetParam()) == 0) {
    GTEST_SKIP() << "this processor lacks " << name_of(GetParam());
  }
  for (const core::Operator& op : built_in_ops()) {
    if (!has_kernel_for(op, GetParam())) continue;
    EXPECT_EQ(core::select_kernel(op, Device::kCpu, GetParam())->isa, level_of(GetParam()))
        << op.full_name;
  }
}

INSTANTIATE_TEST_SUITE_P(Each, InstructionSet, ::testing::ValuesIn(compiled_levels()),
                         [](const auto& level) { return name_of(level.param); });

}  // namespace
}  // namespace opkiln
