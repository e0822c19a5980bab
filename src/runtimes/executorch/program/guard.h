// ExecuTorch explains a failure only in its log, and many of its checks abort the process.
#pragma once

#include <stdexcept>
#include <string>

#include "opkiln/macros.h"

namespace opkiln::executorch_runtime {

// Whatever ExecuTorch was working on when it threw this must not be used again.
struct Aborted : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// While one exists, this thread's log is kept here and not printed, and a failed check throws
// Aborted. Other threads, and an app's own calls of ExecuTorch, log and abort as before.
class OPKILN_EXPORT Guard {
 public:
  Guard();
  ~Guard();
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;

  // The first few errors, on one line.
  const std::string& errors() const { return errors_; }

 private:
  static void install();

  Guard* outer_;
  std::string errors_;
  int error_count_ = 0;
};

}  // namespace opkiln::executorch_runtime
