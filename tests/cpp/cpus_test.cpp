#include "core/cpus.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <vector>

namespace opkiln::core {
namespace {

class CpusTest : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(root_.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories(std::filesystem::path(root_ + path).parent_path());
    std::ofstream(root_ + path) << text << '\n';
  }
  void write_cpu(int cpu, const std::string& name, const std::string& text) const {
    write("/sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/" + name, text);
  }
  void write_capacities(const std::vector<int>& capacities) const {
    write("/sys/devices/system/cpu/present", "0-" + std::to_string(capacities.size() - 1));
    int cpu = 0;
    for (const int capacity : capacities)
      write_cpu(cpu++, "cpu_capacity", std::to_string(capacity));
  }
  void mount_v2(const std::string& cgroup, const std::string& top = "/") const {
    write("/proc/self/cgroup", "0::" + cgroup);
    write("/proc/self/mountinfo", "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 22 0:26 " + top +
                                      " /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw");
  }

  Cpus read(const std::set<int>& allowed = {0, 1, 2, 3, 4, 5, 6, 7}) const {
    return read_cpus(root_, allowed);
  }

 private:
  std::string root_ = testing::TempDir() + "cpus-XXXXXX";
};

TEST_F(CpusTest, WithNoFilesTheMaskDecides) {
  const Cpus cpus = read({1, 5, 70});
  EXPECT_EQ(cpus.thread_limit(), 3);
  EXPECT_FALSE(cpus.performance_cores || cpus.quota);
}

TEST_F(CpusTest, LeavesOutOnlyTheSlowestKindOfCore) {
  const std::pair<std::vector<int>, int> cases[] = {
      {{414, 414, 414, 414, 1024, 1024, 1024, 1024}, 4},
      {{160, 160, 160, 160, 498, 498, 1024, 1024}, 4},
      {{280, 280, 300, 850, 850, 850, 850, 1024}, 5},
      {{765, 765, 765, 765, 765, 765, 1024, 1024}, 8},
      {{1024, 1024, 1024, 1024, 1024, 1024, 1024, 1024}, 8},
  };
  for (const auto& [capacities, threads] : cases) {
    write_capacities(capacities);
    EXPECT_EQ(read().thread_limit(), threads) << capacities[0];
  }
}

TEST_F(CpusTest, CountsTheCoresInTheMask) {
  write_capacities({160, 160, 160, 160, 498, 498, 1024, 1024});
  EXPECT_EQ(read({0, 1, 6}).thread_limit(), 1);
  EXPECT_EQ(read({0, 1, 2}).thread_limit(), 3);
  EXPECT_EQ(read({4, 5, 6, 7}).thread_limit(), 4);
}

TEST_F(CpusTest, CountsIntelsPerformanceCoresOnce) {
  for (int cpu = 0; cpu < 4; ++cpu) {
    write_cpu(cpu, "topology/thread_siblings_list", cpu % 2 == 0 ? "0,2" : "1,3");
  }
  EXPECT_EQ(read().thread_limit(), 8);
  write("/sys/devices/cpu_core/cpus", "0-2,3");
  write("/sys/devices/cpu_atom/cpus", "4-7");
  EXPECT_EQ(read().thread_limit(), 2);
  EXPECT_EQ(read({1, 3, 4}).thread_limit(), 1);
}

TEST_F(CpusTest, RoundsAQuotaUp) {
  mount_v2("/");
  const std::pair<const char*, int> cases[] = {
      {"200000 100000", 2},
      {"125000 50000", 3},
      {"1000 100000", 1},
      {"6400000 100000", 8},
      {"max 100000", 8},
      {"100000 0", 8},
      {"100000", 8},
      {"", 8},
      {"99999999999999999999 1", 8},
  };
  for (const auto& [text, threads] : cases) {
    write("/sys/fs/cgroup/cpu.max", text);
    EXPECT_EQ(read().thread_limit(), threads) << text;
  }
}

TEST_F(CpusTest, TakesTheLeastQuotaOfItsAncestors) {
  mount_v2("/pods/pod:1/app");
  write("/sys/fs/cgroup/pods/cpu.max", "600000 100000");
  write("/sys/fs/cgroup/pods/pod:1/cpu.max", "250000 100000");
  write("/sys/fs/cgroup/pods/pod:1/app/cpu.max", "400000 100000");
  write("/sys/fs/cgroup/pods/other/cpu.max", "100000 100000");
  EXPECT_EQ(read().quota, 2.5);
  write_capacities({414, 414, 414, 414, 414, 414, 1024, 1024});
  EXPECT_EQ(read().thread_limit(), 2);
}

TEST_F(CpusTest, IgnoresAMountOfAnotherCgroup) {
  write("/sys/fs/cgroup/cpu.max", "100000 100000");
  mount_v2("/docker/abc", "/docker/ab");
  EXPECT_FALSE(read().quota);
  mount_v2("/../other");
  EXPECT_FALSE(read().quota);
}

TEST_F(CpusTest, ReadsVersion1BesideVersion2) {
  write("/proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc/job\n0::/");
  write("/proc/self/mountinfo",
        "30 22 0:26 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
        "31 22 0:27 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
        "32 22 0:28 /docker/abc /my\\040cgroup ro master:9 - cgroup cgroup rw,cpu,cpuacct");
  write("/my cgroup/job/cpu.cfs_quota_us", "-1");
  write("/my cgroup/job/cpu.cfs_period_us", "100000");
  EXPECT_FALSE(read().quota);
  write("/my cgroup/cpu.cfs_quota_us", "150000");
  write("/my cgroup/cpu.cfs_period_us", "50000");
  EXPECT_EQ(read().quota, 3);
}

}  // namespace
}  // namespace opkiln::core
