#include "runtimes/executorch/program/guard.h"

#include <executorch/runtime/platform/platform.h>
#include <executorch/runtime/platform/runtime.h>

#include <mutex>
#include <string_view>
#include <utility>

#include "runtimes/executorch/threads.h"

namespace opkiln::executorch_runtime {
namespace {

namespace et = ::executorch::runtime;

constexpr int kMaxErrors = 2;  // A cause, and the operator that met it.

thread_local Guard* current = nullptr;

}  // namespace

Guard::Guard() : outer_(nullptr) {
  static std::once_flag installed;
  std::call_once(installed, install);
  outer_ = std::exchange(current, this);
}

Guard::~Guard() { current = outer_; }

void Guard::install() {
  et::runtime_init();
  static const et::PalImpl kBefore = *et::get_pal_impl();
  const auto log = [](et_timestamp_t time, et_pal_log_level_t level, const char* file,
                      const char* function, size_t line, const char* message, size_t length) {
    // Unwinding would take the stack from under the other workers, so there an abort stands.
    if (current == nullptr || (level == kFatal && is_in_parallel_for())) {
      return kBefore.emit_log_message(time, level, file, function, line, message, length);
    }
    if ((level != kError && level != kFatal) || ++current->error_count_ > kMaxErrors) return;
    if (!current->errors_.empty()) current->errors_ += "; ";
    for (const char c : std::string_view(message)) {
      current->errors_ += static_cast<unsigned char>(c) < ' ' ? ' ' : c;
    }
  };
  const auto abort = [] {
    if (current != nullptr && !is_in_parallel_for()) throw Aborted(current->errors_);
    kBefore.abort();
  };
  // register_pal would print an error where the app, or ExecuTorch's Python module, has called it.
  auto* platform = const_cast<et::PalImpl*>(et::get_pal_impl());
  platform->emit_log_message = log;
  platform->abort = abort;
}

}  // namespace opkiln::executorch_runtime
