#pragma once

#include <array>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "core/operator.h"
#include "opkiln/isa.h"

namespace opkiln::core {

// The ops that one runtime knows. Runtimes take bare function pointers, so each op gets a numbered
// slot here and the adapter has one trampoline for each number.
class Registry {
 public:
  static constexpr int kSlots = 512 + 128;  // For users' ops, and for the built-in ones.

  // How an adapter tells its runtime about an op.
  struct Runtime {
    std::function<bool(const Operator&)> is_taken;
    std::function<Status(const Operator&, int slot)> install;
    BackwardOps backward_ops = BackwardOps::kRequired;
  };

  // Adding a table again does nothing. A wrong declaration or a taken name adds none of its ops.
  Status add(const detail::OpTable* table, const Runtime& runtime);

  // Null if no op has this name, which is as in "opkiln::linear".
  const Operator* find(const std::string& full_name);

  // Whether any op has a kernel for it.
  bool serves(Device device);

  std::vector<const Operator*> ops_of(const detail::OpTable* table);

  // A slot is never changed once the runtime knows of it, so calls take no lock.
  const Operator& at(int slot) const { return *slots_[slot]; }
  Isa isa() const { return isa_; }

 private:
  Status check_names(const std::vector<Operator>& ops, const Runtime& runtime) const;

  std::mutex mutex_;
  std::array<std::unique_ptr<const Operator>, kSlots> slots_;
  int used_ = 0;
  std::vector<std::pair<const detail::OpTable*, std::vector<const Operator*>>> libraries_;
  Isa isa_ = Isa::kReference;
};

// {Trampoline<0>::run, Trampoline<1>::run, ...}
template <template <int> class Trampoline, int... Slots>
constexpr auto make_trampolines(std::integer_sequence<int, Slots...> /*slots*/) {
  // Spelled out, since deducing this many elements passes clang's nesting limit.
  return std::array<decltype(&Trampoline<0>::run), sizeof...(Slots)>{&Trampoline<Slots>::run...};
}

template <template <int> class Trampoline>
inline constexpr auto kTrampolines =
    make_trampolines<Trampoline>(std::make_integer_sequence<int, Registry::kSlots>());

}  // namespace opkiln::core
