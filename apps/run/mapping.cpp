#include "mapping.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>

#include "runtimes/executorch/program/file.h"

namespace opkiln::run {
namespace {

int watched = -1;
struct stat first_seen = {};

// NOLINTNEXTLINE(bugprone-signal-handler)
void explain_crash(int number) {
  struct stat now = {};
  if (fstat(watched, &now) == 0 && !executorch_runtime::is_same_version(first_seen, now)) {
    constexpr char kMessage[] =
        "opkiln-run: the program's file changed while it was memory-mapped; --no-mmap reads it "
        "first\n";
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage, sizeof(kMessage) - 1);
    _exit(1);
  }
  std::signal(number, SIG_DFL);
  std::raise(number);
}

}  // namespace

void explain_crashes_if_changed(const std::string& path) {
  watched = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (watched < 0 || fstat(watched, &first_seen) != 0) return;  // The loader will say why.
  for (const int number : {SIGBUS, SIGSEGV, SIGFPE, SIGABRT}) std::signal(number, explain_crash);
}

}  // namespace opkiln::run
