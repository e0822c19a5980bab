// How many threads the machine has room for: its big and little cores, and a container's quota.
#pragma once

#include <optional>
#include <set>
#include <string>

namespace opkiln::core {

struct Cpus {
  int allowed = 1;  // Logical CPUs in the affinity mask.
  // The physical performance cores among those, if the processor also has efficiency cores.
  std::optional<int> performance_cores;
  std::optional<double> quota;  // In CPUs' worth of time.

  // The most threads to use by default.
  int thread_limit() const;
};

// This thread's. On Linux, OPKILN_FSROOT names a folder whose proc and sys stand for the real ones.
Cpus detect_cpus();

// From Linux's files under `root`. One that is missing or malformed sets no limit.
Cpus read_cpus(const std::string& root, const std::set<int>& allowed);

}  // namespace opkiln::core
