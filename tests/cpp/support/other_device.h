// What the Metal emulator needs of the harness, to put its kernels through the same tests.
#pragma once

#include <string>

#include "opkiln/context.h"
#include "support/harness.h"

namespace opkiln::testing {

// If set, expect_kernels_match_reference calls this instead of running the CPU's kernels.
inline void (*compare_other_device)(const std::string& name, const Arguments& arguments,
                                    double absolute) = nullptr;

// Runs the Metal kernel, or the reference if `encoder` is null. Mutated arguments are left as they
// were: the op gets copies, which follow its outputs in the result.
Result run_on_copies(const std::string& name, Arguments arguments, metal::Encoder* encoder,
                     Isa isa = Isa::kReference, int threads = 1);

void expect_close(const Tensor& actual, const Tensor& expected, double absolute);

}  // namespace opkiln::testing
