// ExecuTorch sizes its pool with the cpuinfo library, and this only lowers that. cpuinfo knows no
// quota, the wheels leave out its header, and PyTorch alone doesn't export it.
#include "core/cpus.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <thread>

#include "core/cgroup.h"
#include "core/system_files.h"

#if defined(__linux__)
#include <sched.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace opkiln::core {
namespace {

constexpr int kMostCpus = 8192;  // Linux's own limit.

// As in "0-3,8".
std::set<int> read_cpu_list(const std::string& path) {
  std::set<int> cpus;
  for (const std::string& range : split_fields(read_line(path), ',')) {
    // With no dash, find() + 1 is 0.
    const int64_t last = leading_number(range.substr(range.find('-') + 1));
    for (int64_t cpu = std::max<int64_t>(leading_number(range), 0); cpu <= last && cpu < kMostCpus;
         ++cpu) {
      cpus.insert(static_cast<int>(cpu));
    }
  }
  return cpus;
}

std::string folder_of(const std::string& root, int cpu) {
  return root + "/sys/devices/system/cpu/cpu" + std::to_string(cpu);
}

// Empty if all are alike.
std::set<int> performance_cpus(const std::string& root) {
  // Intel's hybrid processors have a performance counter unit for each kind of core.
  if (!read_cpu_list(root + "/sys/devices/cpu_atom/cpus").empty()) {
    return read_cpu_list(root + "/sys/devices/cpu_core/cpus");
  }
  std::multimap<double, int> by_capacity;
  for (const int cpu : read_cpu_list(root + "/sys/devices/system/cpu/present")) {
    const int64_t capacity = leading_number(read_line(folder_of(root, cpu) + "/cpu_capacity"));
    if (capacity > 0) by_capacity.emplace(capacity, cpu);
  }
  if (by_capacity.empty()) return {};
  // Only the slowest kind is left out, since a phone's middle cores do much of its work. Cores of
  // one kind can differ a little in their clocks.
  const double slow = 1.2 * by_capacity.begin()->first;
  if (by_capacity.begin()->first > by_capacity.rbegin()->first * 2 / 3) return {};
  std::set<int> cpus;
  for (const auto& [capacity, cpu] : by_capacity) {
    if (capacity > slow) cpus.insert(cpu);
  }
  return cpus;
}

// One thread for each physical core: the scheduler would put a second on an efficiency core.
std::optional<int> count_performance_cores(const std::string& root, const std::set<int>& allowed) {
  std::set<int> cores;
  for (const int cpu : performance_cpus(root)) {
    if (allowed.count(cpu) == 0) continue;
    const std::set<int> siblings =
        read_cpu_list(folder_of(root, cpu) + "/topology/thread_siblings_list");
    cores.insert(siblings.empty() ? cpu : *siblings.begin());
  }
  if (cores.empty()) return {};
  return static_cast<int>(cores.size());
}

#if defined(__APPLE__)
int read_sysctl(const char* name) {
  int value = 0;
  size_t size = sizeof(value);
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
}
#endif

}  // namespace

int Cpus::thread_limit() const {
  const double cores = performance_cores.value_or(allowed);
  return static_cast<int>(std::min(cores, std::ceil(quota.value_or(cores))));
}

Cpus read_cpus(const std::string& root, const std::set<int>& allowed) {
  return {static_cast<int>(allowed.size()), count_performance_cores(root, allowed),
          read_cpu_quota(root)};
}

Cpus detect_cpus() {
#if defined(__linux__)
  std::vector<cpu_set_t> mask(kMostCpus / CPU_SETSIZE);
  const size_t bytes = mask.size() * sizeof(cpu_set_t);
  if (sched_getaffinity(0, bytes, mask.data()) == 0) {
    std::set<int> allowed;
    for (int cpu = 0; cpu < kMostCpus; ++cpu) {
      if (CPU_ISSET_S(cpu, bytes, mask.data())) allowed.insert(cpu);
    }
    const char* root = std::getenv("OPKILN_FSROOT");
    return read_cpus(root != nullptr ? root : "", allowed);
  }
#endif
  Cpus cpus;
  cpus.allowed = std::max(static_cast<int>(std::thread::hardware_concurrency()), 1);
#if defined(__APPLE__)
  // The last level is the slowest.
  const int levels = read_sysctl("hw.nperflevels");
  int cores = 0;
  for (int level = 0; level + 1 < levels; ++level) {
    cores += read_sysctl(("hw.perflevel" + std::to_string(level) + ".physicalcpu").c_str());
  }
  if (cores > 0) cpus.performance_cores = cores;
#endif
  return cpus;
}

}  // namespace opkiln::core
