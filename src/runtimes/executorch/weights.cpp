#include "runtimes/executorch/weights.h"

#include <map>
#include <mutex>
#include <tuple>

namespace opkiln::executorch_runtime {
namespace {

namespace et = ::executorch::runtime;

Status read(const et::NamedDataMap* data, const graph::Binding& binding, Device device,
            std::shared_ptr<void>& weight) {
  OPKILN_REQUIRE(data != nullptr, "the program has no weights");
  et::Result<et::FreeableBuffer> found = data->get_data(binding.key);
  OPKILN_REQUIRE(found.error() != et::Error::MemoryAllocationFailed, "out of memory for a weight");
  OPKILN_REQUIRE(found.ok() && found->size() == static_cast<size_t>(binding.bytes),
                 "a weight is missing or damaged");
  if (device == Device::kCpu) {
    const auto buffer = std::make_shared<et::FreeableBuffer>(std::move(*found));
    weight = {buffer, const_cast<void*>(buffer->data())};
    return Status::success();
  }
  cuda::Memory on_gpu;
  OPKILN_TRY(cuda::allocate(device, binding.bytes, "weights", on_gpu));
  weight = on_gpu.owner;
  return cuda::copy(device, on_gpu.data, found->data(), binding.bytes);
}

}  // namespace

Status fetch_weight(const et::NamedDataMap* data, const graph::Binding& binding, Device device,
                    cuda::Memory& weight) {
  if (binding.bytes == 0) return cuda::allocate(device, 0, "weights", weight);
  // A program outlasts its graphs, so an entry expires before another can have its address.
  using Key = std::tuple<const void*, std::string, int64_t, Device>;
  static auto* loaded = new std::map<Key, std::weak_ptr<void>>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const Key key = {data, binding.key, binding.bytes, device};
  std::shared_ptr<void> found = (*loaded)[key].lock();
  if (found == nullptr) {
    for (auto it = loaded->begin(); it != loaded->end();) {
      it = it->second.expired() ? loaded->erase(it) : std::next(it);
    }
    OPKILN_TRY(read(data, binding, device, found));
    (*loaded)[key] = found;
  }
  weight = {found, static_cast<char*>(found.get()), binding.bytes};
  return Status::success();
}

}  // namespace opkiln::executorch_runtime
