#pragma once

#include "options.h"
#include "profiler.h"
#include "runtimes/executorch/program/program.h"

namespace opkiln::run {

// Streams a language model's answers to stdout, or prints them as JSON. Loading began at `start`.
void generate_text(executorch_runtime::Program& program, const Options& options, Profiler& profiler,
                   Clock::time_point start);

}  // namespace opkiln::run
