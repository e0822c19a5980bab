#include "runtimes/executorch/program/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <stdexcept>

namespace opkiln::executorch_runtime {
namespace {

namespace et = ::executorch::runtime;

constexpr size_t kMaxRead = size_t{1} << 30;  // macOS refuses a read of 2 GiB.

}  // namespace

ProgramFile::ProgramFile(std::string path, bool maps) : path_(std::move(path)), maps_(maps) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const int opened = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (opened >= 0) file_.reset(fdopen(opened, "rb"));
  if (file_ == nullptr || fstat(opened, &opened_) != 0) fail(std::strerror(errno));
  if (!S_ISREG(opened_.st_mode)) fail("it is not a regular file");
}

Pages ProgramFile::read(uint64_t offset, size_t size, bool maps) const {
  if (!holds(offset, size)) throw std::runtime_error(path_ + " is truncated or damaged");
  Pages pages = maps ? Pages(descriptor(), offset, size) : Pages(size);
  pages.prefer_huge_pages();
  if (maps) {
    pages.populate();
  } else {
    copy(offset, size, pages.data());
  }
  check_unchanged();
  return pages;
}

void ProgramFile::check_mapping() const {
  if (maps_) check_unchanged("memory-mapped");
}

// ExecuTorch may be built without exceptions, so these two report through its log.
et::Result<et::FreeableBuffer> ProgramFile::load(size_t offset, size_t size,
                                                 const SegmentInfo& segment) const {
  // A change to the verified structure could send ExecuTorch anywhere, so that is never mapped.
  const bool maps = maps_ && segment.segment_type != SegmentInfo::Type::Program;
  try {
    auto* pages = new Pages(read(offset, size, maps));
    const auto release = [](void* owner, void*, size_t) { delete static_cast<Pages*>(owner); };
    return et::FreeableBuffer(static_cast<const void*>(pages->data()), size, release, pages);
  } catch (const std::bad_alloc&) {
    return et::Error::MemoryAllocationFailed;
  } catch (const std::runtime_error& error) {
    ET_LOG(Error, "%s", error.what());
    return et::Error::AccessFailed;
  }
}

et::Error ProgramFile::load_into(size_t offset, size_t size, const SegmentInfo& /*segment*/,
                                 void* buffer) const {
  try {
    copy(offset, size, buffer);
    check_unchanged();
    return et::Error::Ok;
  } catch (const std::runtime_error& error) {
    ET_LOG(Error, "%s", error.what());
    return et::Error::AccessFailed;
  }
}

void ProgramFile::copy(uint64_t offset, size_t size, void* buffer) const {
  for (size_t done = 0; done < size;) {
    const ssize_t count = pread(descriptor(), static_cast<char*>(buffer) + done,
                                std::min(size - done, kMaxRead), static_cast<off_t>(offset + done));
    if (count == 0) fail("it ends too early");
    if (count < 0 && errno != EINTR) fail(std::strerror(errno));
    done += std::max<ssize_t>(count, 0);
  }
}

void ProgramFile::check_unchanged(const char* during) const {
  struct stat now = {};
  if (fstat(descriptor(), &now) != 0) fail(std::strerror(errno));
  if (!is_same_version(opened_, now)) fail(std::string("it changed while it was ") + during);
}

void ProgramFile::fail(const std::string& reason) const {
  throw std::runtime_error("can't read " + path_ + ": " + reason);
}

}  // namespace opkiln::executorch_runtime
