#include "core/registry.h"

#include <algorithm>
#include <cstdlib>

#include "core/cpu_features.h"

namespace opkiln::core {

Status Registry::check_names(const std::vector<Operator>& ops, const Runtime& runtime) const {
  OPKILN_REQUIRE(used_ + ops.size() <= kSlots, "one process can register at most %d ops", kSlots);
  for (const Operator& op : ops) {
    const bool ours = std::any_of(slots_.begin(), slots_.begin() + used_, [&](const auto& other) {
      return other->full_name == op.full_name;
    });
    OPKILN_REQUIRE(!ours && !runtime.is_taken(op),
                   "another op named %s is already registered; rename one of them, or load only "
                   "one copy of its library",
                   op.full_name.c_str());
  }
  return Status::success();
}

Status Registry::add(const detail::OpTable* table, const Runtime& runtime) {
  OPKILN_REQUIRE(table != nullptr,
                 "the op library is null, as it is until its static initializers have run; "
                 "register it from main() or JNI_OnLoad");
  const std::lock_guard<std::mutex> lock(mutex_);
  for (const auto& library : libraries_) {
    if (library.first == table) return Status::success();
  }
  if (used_ == 0) OPKILN_TRY(choose_isa(std::getenv("OPKILN_ISA"), detect_isas(), isa_));
  std::vector<Operator> ops;
  OPKILN_TRY(compile_library(*table, ops, runtime.backward_ops));
  OPKILN_TRY(check_names(ops, runtime));

  std::vector<const Operator*> added;
  for (Operator& op : ops) {
    const int slot = used_++;
    slots_[slot] = std::make_unique<const Operator>(std::move(op));
    OPKILN_TRY(runtime.install(at(slot), slot));
    added.push_back(&at(slot));
  }
  libraries_.emplace_back(table, std::move(added));
  return Status::success();
}

const Operator* Registry::find(const std::string& full_name) {
  const std::lock_guard<std::mutex> lock(mutex_);
  for (int slot = 0; slot < used_; ++slot) {
    if (at(slot).full_name == full_name) return &at(slot);
  }
  return nullptr;
}

bool Registry::serves(Device device) {
  const std::lock_guard<std::mutex> lock(mutex_);
  for (int slot = 0; slot < used_; ++slot) {
    for (const detail::KernelSpec& kernel : at(slot).spec->kernels) {
      if (kernel.device == device) return true;
    }
  }
  return false;
}

std::vector<const Operator*> Registry::ops_of(const detail::OpTable* table) {
  const std::lock_guard<std::mutex> lock(mutex_);
  for (const auto& library : libraries_) {
    if (library.first == table) return library.second;
  }
  return {};
}

}  // namespace opkiln::core
