#pragma once

#include <optional>
#include <string>

namespace opkiln::core {

// The least CPU quota of this process's cgroup and its ancestors, in v1 or v2, in CPUs' worth of
// time. `root` is put before every path.
std::optional<double> read_cpu_quota(const std::string& root);

}  // namespace opkiln::core
