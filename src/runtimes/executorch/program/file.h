#pragma once

#include <executorch/runtime/core/data_loader.h>
#include <sys/stat.h>

#include <cstdio>
#include <memory>
#include <string>

#include "runtimes/executorch/program/memory.h"

namespace opkiln::executorch_runtime {

// Whether a file kept its size and its time of modification.
inline bool is_same_version(const struct stat& before, const struct stat& now) {
#if defined(__APPLE__)
  const timespec first = before.st_mtimespec;
  const timespec second = now.st_mtimespec;
#else
  const timespec first = before.st_mtim;
  const timespec second = now.st_mtim;
#endif
  return before.st_size == now.st_size && first.tv_sec == second.tv_sec &&
         first.tv_nsec == second.tv_nsec;
}

// A .pte, opened once. Each part is read when ExecuTorch asks for it, so a delegate that repacks
// its weights never has them all twice.
class ProgramFile final : public ::executorch::runtime::DataLoader {
 public:
  // If it `maps`, parts are memory-mapped and not copied. A failure is a std::runtime_error.
  ProgramFile(std::string path, bool maps);

  const std::string& path() const { return path_; }
  uint64_t length() const { return opened_.st_size; }
  bool holds(uint64_t offset, uint64_t size) const {
    return offset <= length() && size <= length() - offset;
  }

  // Throws if the file has been written since it was opened: two parts are of one program.
  Pages read(uint64_t offset, size_t size) const { return read(offset, size, maps_); }

  // Throws if parts are mapped and the file has been written, which changes them too.
  void check_mapping() const;

  ::executorch::runtime::Result<::executorch::runtime::FreeableBuffer> load(
      size_t offset, size_t size, const SegmentInfo& segment) const override;
  ::executorch::runtime::Error load_into(size_t offset, size_t size, const SegmentInfo& segment,
                                         void* buffer) const override;
  ::executorch::runtime::Result<size_t> size() const override { return size_t{length()}; }

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  int descriptor() const { return fileno(file_.get()); }
  Pages read(uint64_t offset, size_t size, bool maps) const;
  void copy(uint64_t offset, size_t size, void* buffer) const;
  void check_unchanged(const char* during = "being loaded") const;
  [[noreturn]] void fail(const std::string& reason) const;

  std::string path_;
  bool maps_;
  std::unique_ptr<std::FILE, Close> file_;
  struct stat opened_ = {};
};

}  // namespace opkiln::executorch_runtime
