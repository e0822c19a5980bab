#include "run.h"

#include <cstdio>
#include <exception>

#include "generate.h"
#include "mapping.h"
#include "op_libraries.h"
#include "options.h"
#include "tensors.h"
#include "text/session/model.h"

namespace opkiln::run {
namespace {

using executorch_runtime::Program;

// A language model's one plain argument is its prompt, since its forward takes two tensors.
bool generates_text(const Program& program, const Options& options) {
  if (options.asks_for_text || options.asks_for_tensors) return options.asks_for_text;
  return options.inputs.size() <= 1 && text::TextModel::is_one(program);
}

void run(const Options& options) {
  if (options.help) {
    std::fputs(kUsage, stdout);
    return;
  }
  register_op_libraries(options.op_libraries);
  executorch_runtime::set_thread_count(
      options.threads > 0 ? options.threads : executorch_runtime::default_thread_count());
  const Clock::time_point start = Clock::now();
  Profiler profiler;
  // A conversation is long enough for its file to change, and for the copy not to matter.
  const bool maps = options.mmap.value_or(!options.text.chat);
  if (maps) explain_crashes_if_changed(options.program);
  Program program(options.program, maps, options.profile ? &profiler : nullptr);
  if (!program.notice().empty()) std::fprintf(stderr, "opkiln-run: %s\n", program.notice().c_str());
  const auto use = generates_text(program, options) ? generate_text : run_on_tensors;
  use(program, options, profiler, start);
}

}  // namespace
}  // namespace opkiln::run

int opkiln_run_main(int argc, char** argv) {
  try {
    opkiln::run::run(opkiln::run::parse_options(argc, argv));
    return 0;
  } catch (const opkiln::run::UsageError& error) {
    std::fprintf(stderr, "opkiln-run: %s\n\n%s", error.what(), opkiln::run::kUsage);
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "opkiln-run: %s\n", error.what());
    return 1;
  }
}
