#include "output.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <random>
#include <set>
#include <stdexcept>

namespace opkiln::run {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxLinks = 40;

[[noreturn]] void fail(const std::string& path, const std::string& reason) {
  throw std::runtime_error("can't write " + path + ": " + reason);
}

// Where a path leads, even through a link to a file that does not exist yet.
fs::path destination_of(const std::string& path) {
  fs::path target = path;
  std::error_code error;
  for (int links = 0; links < kMaxLinks && fs::is_symlink(target, error); ++links) {
    target = target.parent_path() / fs::read_symlink(target);
  }
  const fs::path folder =
      fs::canonical(target.has_parent_path() ? target.parent_path() : ".", error);
  if (error) fail(path, error.message());
  return folder / target.filename();
}

bool is_written_through(const std::string& path) {
  std::error_code ignored;
  return fs::is_other(fs::status(path, ignored)) || is_stdout(path);
}

// Closes the file.
bool write_all(std::FILE* file, std::initializer_list<std::string_view> parts) {
  if (file == nullptr) return false;
  const bool written = std::all_of(parts.begin(), parts.end(), [&](std::string_view part) {
    return part.empty() || std::fwrite(part.data(), part.size(), 1, file) == 1;
  });
  return std::fclose(file) == 0 && written;
}

// Removes a file when it goes out of scope, or when a signal ends the process first.
class Partial {
 public:
  explicit Partial(const fs::path& folder) {
    path = folder / ("." + std::to_string(std::random_device()()) + ".partial");
    for (const int number : kSignals) {
      if (std::signal(number, remove_and_die) == SIG_IGN) std::signal(number, SIG_IGN);
    }
  }
  ~Partial() { unlink(path.c_str()); }

  static inline std::string path;

 private:
  static constexpr int kSignals[] = {SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

  // NOLINTNEXTLINE(bugprone-signal-handler)
  static void remove_and_die(int number) {
    unlink(path.c_str());
    std::signal(number, SIG_DFL);
    std::raise(number);
  }
};

bool replace(const fs::path& target, std::initializer_list<std::string_view> parts) {
  struct stat old = {};
  const bool exists = stat(target.c_str(), &old) == 0;
  const int file = open(Partial::path.c_str(), O_WRONLY | O_CREAT | O_EXCL, exists ? 0600 : 0666);
  if (file < 0) return false;
  if (exists) {
    // Only root may give a file away. If even the group can't be kept, its rights go to no other.
    const bool keeps_group = fchown(file, old.st_uid, old.st_gid) == 0 ||
                             fchown(file, static_cast<uid_t>(-1), old.st_gid) == 0;
    fchmod(file, old.st_mode & (keeps_group ? 0777 : 0707));
  }
  return write_all(fdopen(file, "wb"), parts) &&
         std::rename(Partial::path.c_str(), target.c_str()) == 0;
}

}  // namespace

void check_outputs(const std::vector<std::string>& outputs,
                   const std::vector<std::string>& sources) {
  std::set<fs::path> taken;
  for (const std::string& path : outputs) {
    std::error_code error;
    for (const std::string& source : sources) {
      if (fs::equivalent(path, source, error)) fail(path, "this run reads it, as " + source);
    }
    if (is_written_through(path)) continue;
    const fs::file_status status = fs::status(path, error);
    if (status.type() == fs::file_type::none) fail(path, error.message());
    if (fs::is_directory(status)) fail(path, "it is a folder");
    const fs::path target = destination_of(path);
    if (access(target.parent_path().c_str(), W_OK) != 0 ||
        (fs::exists(status) && access(path.c_str(), W_OK) != 0)) {
      fail(path, std::strerror(errno));
    }
    if (!taken.insert(target).second) fail(path, "--output names it twice");
  }
}

bool is_stdout(const std::string& path) {
  struct stat named = {};
  struct stat out = {};
  return stat(path.c_str(), &named) == 0 && fstat(STDOUT_FILENO, &out) == 0 &&
         named.st_dev == out.st_dev && named.st_ino == out.st_ino;
}

void write_output(const std::string& path, std::initializer_list<std::string_view> parts) {
  if (is_written_through(path)) {
    std::FILE* file =
        is_stdout(path) ? fdopen(dup(STDOUT_FILENO), "wb") : std::fopen(path.c_str(), "wb");
    if (!write_all(file, parts)) fail(path, std::strerror(errno));
    return;
  }
  const fs::path target = destination_of(path);
  const Partial partial(target.parent_path());
  if (!replace(target, parts)) fail(path, std::strerror(errno));
}

}  // namespace opkiln::run
