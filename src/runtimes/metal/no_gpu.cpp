// For a build without Metal, whose hosts run every op on the CPU.
#include "runtimes/metal/gpu.h"

namespace opkiln::metal::gpu {
namespace {

Status absent() { return Status::error("%s", why_unavailable()); }

}  // namespace

const char* why_unavailable() {
#if defined(__APPLE__)
  return "opkiln was built without Apple's metal-cpp headers";
#else
  return "this is no Apple system";
#endif
}

Status compile(const Shader& /*shader*/, void*& /*library*/) { return absent(); }
Status link(void* /*library*/, const char* /*kernel*/, void*& /*pipeline*/) { return absent(); }
Status wrap(const Pages& /*pages*/, void*& /*buffer*/) { return absent(); }
void release(void* /*buffer*/) {}
Status submit(const std::vector<Command>& /*commands*/) { return absent(); }

}  // namespace opkiln::metal::gpu
