#include "op_libraries.h"

#include <dlfcn.h>

#include <filesystem>
#include <stdexcept>

#include "opkiln/executorch.h"

namespace opkiln::run {
namespace {

namespace fs = std::filesystem;

#if defined(__APPLE__)
constexpr const char* kSuffix = ".dylib";
#else
constexpr const char* kSuffix = ".so";
#endif

// The library stays open for good, since ExecuTorch can't forget a kernel.
const detail::OpTable* open_library(const fs::path& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, "opkiln_ops") : nullptr;
  if (entry == nullptr) {
    throw std::runtime_error(path.string() + " is not an opkiln op library: " + dlerror());
  }
  return reinterpret_cast<const detail::OpTable* (*)()>(entry)();
}

}  // namespace

std::string find_op_library(const std::string& name) {
  if (fs::is_regular_file(name)) return fs::absolute(name);
  // When pip installed it, this code lies in <packages>/opkiln/lib.
  Dl_info self = {};
  if (name.find('/') == std::string::npos && dladdr(kSuffix, &self) != 0) {
    const fs::path packaged = fs::path(self.dli_fname).parent_path() / ".." / ".." / name / "lib" /
                              ("lib" + name + "_ops" + kSuffix);
    if (fs::is_regular_file(packaged)) return packaged;
  }
  throw std::runtime_error("--ops: " + name +
                           " is neither a file nor a package of ops installed beside opkiln");
}

void register_op_libraries(const std::vector<std::string>& libraries) {
  const Status built_in = register_with_executorch(opkiln_ops_opkiln());
  if (!built_in.ok()) throw std::runtime_error(built_in.message());
  for (const std::string& name : libraries) {
    const Status status = register_with_executorch(open_library(find_op_library(name)));
    if (!status.ok()) throw std::runtime_error(name + ": " + status.message());
  }
}

}  // namespace opkiln::run
