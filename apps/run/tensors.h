#pragma once

#include "options.h"
#include "profiler.h"
#include "runtimes/executorch/program/program.h"

namespace opkiln::run {

// Runs a method on .npy files. Loading began at `start`.
void run_on_tensors(executorch_runtime::Program& program, const Options& options,
                    Profiler& profiler, Clock::time_point start);

}  // namespace opkiln::run
