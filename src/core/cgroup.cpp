#include "core/cgroup.h"

#include <algorithm>

#include "core/system_files.h"

namespace opkiln::core {
namespace {

bool lists_cpu(const std::string& controllers) {
  return ("," + controllers + ",").find(",cpu,") != std::string::npos;
}

// mountinfo writes a space as \040.
std::string unescape(const std::string& field) {
  std::string path;
  for (size_t at = 0; at < field.size(); ++at) {
    if (field[at] == '\\' && at + 3 < field.size()) {
      path += static_cast<char>(std::strtol(field.substr(at + 1, 3).c_str(), nullptr, 8));
      at += 3;
    } else {
      path += field[at];
    }
  }
  return path;
}

// Lines are ID:CONTROLLERS:PATH, and v2's has no controllers.
std::optional<std::string> own_cgroup(const std::string& root, bool is_v2) {
  for (const std::string& line : read_lines(root + "/proc/self/cgroup")) {
    const std::vector<std::string> fields = split_fields(line, ':');
    if (fields.size() >= 3 && (is_v2 ? fields[1].empty() : lists_cpu(fields[1]))) {
      return line.substr(fields[0].size() + fields[1].size() + 2);
    }
  }
  return {};
}

// With no limit, v2 has "max" for the time and v1 has -1.
std::optional<double> quota_of(const std::string& folder, bool is_v2) {
  const std::vector<std::string> fields =
      is_v2 ? split_fields(read_line(folder + "/cpu.max"), ' ')
            : std::vector{read_line(folder + "/cpu.cfs_quota_us"),
                          read_line(folder + "/cpu.cfs_period_us")};
  if (fields.size() != 2) return {};
  const auto time = static_cast<double>(leading_number(fields[0]));
  const auto period = static_cast<double>(leading_number(fields[1]));
  if (time <= 0 || period <= 0) return {};
  return time / period;
}

// The names that lead from `top`, the cgroup that a mount shows, down to `cgroup`.
std::optional<std::vector<std::string>> path_between(const std::string& top,
                                                     const std::string& cgroup) {
  const std::vector<std::string> above = split_fields(top, '/');
  const std::vector<std::string> names = split_fields(cgroup, '/');
  const auto [left, first] = std::mismatch(above.begin(), above.end(), names.begin(), names.end());
  if (left != above.end() || std::count(first, names.end(), "..") != 0) return {};
  return std::vector(first, names.end());
}

}  // namespace

std::optional<double> read_cpu_quota(const std::string& root) {
  std::optional<double> least;
  for (const std::string& line : read_lines(root + "/proc/self/mountinfo")) {
    // ID PARENT DEVICE TOP MOUNT_POINT OPTIONS [TAGS...] - TYPE SOURCE CONTROLLERS
    const std::vector<std::string> fields = split_fields(line, ' ');
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    const bool is_v2 = type == "cgroup2";
    if (!is_v2 && !(type == "cgroup" && lists_cpu(fields.back()))) continue;
    const std::optional<std::string> cgroup = own_cgroup(root, is_v2);
    const auto names = cgroup ? path_between(unescape(fields[3]), *cgroup) : std::nullopt;
    if (!names) continue;
    std::string folder = root + unescape(fields[4]);
    for (size_t depth = 0; depth <= names->size(); ++depth) {
      if (depth > 0) folder += "/" + (*names)[depth - 1];
      const std::optional<double> quota = quota_of(folder, is_v2);
      if (quota && (!least || *quota < *least)) least = quota;
    }
  }
  return least;
}

}  // namespace opkiln::core
