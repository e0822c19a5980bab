// Registers op libraries with PyTorch, and turns its boxed calls into core::call.
#include <torch/csrc/stable/c/shim.h>
#include <torch/csrc/stable/version.h>

#include <cstring>
#include <optional>
#include <stdexcept>
#include <string>

#include "core/call.h"
#include "core/cpu_features.h"
#include "core/cpus.h"
#include "core/describe.h"
#include "runtimes/torch/host.h"
#include "runtimes/torch/registry.h"

namespace opkiln::torch_runtime {
namespace {

using core::Argument;
using core::Kind;

// Lowered by opkiln.testing, to compare each CPU kernel with the reference in one process.
thread_local std::optional<Isa> isa_limit;

// A stack slot holds a small value, or a handle that the kernel now owns, in its low bytes.
template <class T>
T unbox(StableIValue slot) {
  T value;
  std::memcpy(&value, &slot, sizeof(T));  // NOLINT(bugprone-sizeof-expression): T may be a handle.
  return value;
}

Status read_choice(StringHandle handle, const Argument& arg, core::Frame& frame) {
  const std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> owner(handle,
                                                                            torch_delete_string);
  const char* text = nullptr;
  size_t length = 0;
  OPKILN_REQUIRE(
      torch_string_c_str(handle, &text) == 0 && torch_string_length(handle, &length) == 0,
      "can't read %s", arg.name);
  return frame.set_choice(arg, {text, length});
}

Status read_list(StableListHandle handle, const Argument& arg, core::Frame& frame) {
  const std::unique_ptr<StableListOpaque, decltype(&torch_delete_list)> owner(handle,
                                                                              torch_delete_list);
  size_t size = 0;
  OPKILN_REQUIRE(torch_list_size(handle, &size) == 0, "can't read %s", arg.name);
  IntList* list = nullptr;
  OPKILN_TRY(frame.emplace_list(arg, size, list));
  for (size_t index = 0; index < size; ++index) {
    StableIValue item = 0;
    OPKILN_REQUIRE(torch_list_get_item(handle, index, &item) == 0, "can't read %s", arg.name);
    list->values[index] = unbox<int64_t>(item);
  }
  return Status::success();
}

Status read_tensors(StableListHandle handle, const Argument& arg, core::Frame& frame,
                    TorchHost& host) {
  const std::unique_ptr<StableListOpaque, decltype(&torch_delete_list)> owner(handle,
                                                                              torch_delete_list);
  size_t size = 0;
  OPKILN_REQUIRE(torch_list_size(handle, &size) == 0, "can't read %s", arg.name);
  Status status = frame.emplace_tensor_list(arg, size);
  // The list doesn't free its tensors, so each is taken even after an error.
  for (size_t index = 0; index < size; ++index) {
    StableIValue item = 0;
    OPKILN_REQUIRE(torch_list_get_item(handle, index, &item) == 0, "can't read %s", arg.name);
    auto* const tensor = host.keep(Tensor(unbox<AtenTensorHandle>(item)));
    if (status.ok()) status = view_tensor(tensor, arg, frame);
  }
  return status;
}

Status read_argument(StableIValue slot, const Argument& arg, core::Frame& frame, TorchHost& host,
                     Tensor& owner) {
  if (arg.optional) {
    const std::unique_ptr<StableIValue> present(unbox<StableIValue*>(slot));
    if (present == nullptr) return Status::success();
    slot = *present;
  }
  switch (arg.kind) {
    case Kind::kTensor:
      owner.reset(unbox<AtenTensorHandle>(slot));
      return view_tensor(owner.get(), arg, frame);
    case Kind::kTensorList:
      return read_tensors(unbox<StableListHandle>(slot), arg, frame, host);
    case Kind::kChoice:
      return read_choice(unbox<StringHandle>(slot), arg, frame);
    case Kind::kIntList:
      return read_list(unbox<StableListHandle>(slot), arg, frame);
    case Kind::kInt:
      frame.emplace<int64_t>(arg) = unbox<int64_t>(slot);
      break;
    case Kind::kFloat:
      frame.emplace<double>(arg) = unbox<double>(slot);
      break;
    case Kind::kBool:
      frame.emplace<bool>(arg) = unbox<bool>(slot);
      break;
    case Kind::kDType:
      frame.emplace<DType>(arg) = from_torch_dtype(unbox<int32_t>(slot));
      break;
  }
  return Status::success();
}

__attribute__((noinline)) void run_boxed(int slot, StableIValue* stack) {
  const core::Operator& op = registry().at(slot);
  core::Frame frame(op);
  TorchHost host(op);
  std::string error;
  // Every argument is read even after an error, since reading is what frees it.
  for (int index = 0; index < op.input_count; ++index) {
    const Status status =
        read_argument(stack[index], op.args[index], frame, host, host.tensor(index));
    if (!status.ok() && error.empty()) error = status.message();
  }
  if (!error.empty()) throw std::runtime_error(op.full_name + ": " + error);
  const Status status = core::call(op, frame, host, current_isa());
  if (!status.ok()) throw std::runtime_error(op.full_name + ": " + status.message());
  for (int output = 0; output < op.output_count(); ++output) {
    stack[output] = reinterpret_cast<StableIValue>(host.tensor(op.input_count + output).release());
  }
}

template <int Slot>
struct Trampoline {
  static void run(StableIValue* stack, uint64_t /*inputs*/, uint64_t /*outputs*/) {
    run_boxed(Slot, stack);
  }
};

// Deleting a library handle would unregister the op, so the handles are kept for good.
Status install(const core::Operator& op, int slot) {
  const char* space = op.library.c_str();
  TorchLibraryHandle library = nullptr;
  OPKILN_REQUIRE(aoti_torch_library_init_fragment(space, __FILE__, __LINE__, &library) == 0,
                 "PyTorch refuses the namespace %s", space);
  for (const std::string& schema : {core::functional_schema(op), core::out_schema(op)}) {
    OPKILN_REQUIRE(
        aoti_torch_library_def(library, schema.c_str()) == 0,
        "another op named %s is already registered with PyTorch, or its schema is refused: %s",
        op.full_name.c_str(), schema.c_str());
  }
  // Devices without a kernel are included, so that the error is ours and says what to do.
  for (const char* key : {"CPU", "CUDA", "MPS"}) {
    OPKILN_REQUIRE(
        aoti_torch_library_init_impl(space, key, __FILE__, __LINE__, &library) == 0 &&
            torch_library_impl(library, op.spec->name, core::kTrampolines<Trampoline>[slot],
                               TORCH_FEATURE_VERSION) == 0,
        "PyTorch refuses the %s kernel of %s", key, op.full_name.c_str());
  }
  return Status::success();
}

}  // namespace

// Never destroyed: PyTorch may run an op while the process exits.
core::Registry& registry() {
  static auto* instance = new core::Registry;
  return *instance;
}

Isa current_isa() { return isa_limit.value_or(registry().isa()); }

// Python reaches these through ctypes. Each string lasts until the thread's next call.
extern "C" {

// Returns null, or why it failed.
OPKILN_EXPORT const char* opkiln_torch_register(const detail::OpTable* library) {
  thread_local std::string error;
  // The ABI can't look a name up; PyTorch refuses a taken one in install().
  const Status status = registry().add(library, {[](const auto&) { return false; }, install});
  error = status.message();
  return status.ok() ? nullptr : error.c_str();
}

OPKILN_EXPORT const char* opkiln_torch_describe(const detail::OpTable* library) {
  thread_local std::string json;
  json = core::describe(registry().ops_of(library), registry().isa());
  return json.c_str();
}

// Applies to this thread's calls; null lifts it. Returns null, or why it failed.
OPKILN_EXPORT const char* opkiln_torch_limit_isa(const char* name) {
  thread_local std::string error;
  isa_limit.reset();
  if (name == nullptr) return nullptr;
  Isa level = Isa::kReference;
  const Status status = core::choose_isa(name, core::detect_isas(), level);
  if (status.ok()) isa_limit = level;
  error = status.message();
  return status.ok() ? nullptr : error.c_str();
}

OPKILN_EXPORT const char* opkiln_active_isa() { return name_of(registry().isa()); }
OPKILN_EXPORT const char* opkiln_best_isa() { return name_of(core::best_of(core::detect_isas())); }

// Writes four numbers, with 0 for what doesn't apply. Returns null.
OPKILN_EXPORT const char* opkiln_detect_cpus(double* facts) {
  const core::Cpus cpus = core::detect_cpus();
  facts[0] = cpus.allowed;
  facts[1] = cpus.performance_cores.value_or(0);
  facts[2] = cpus.quota.value_or(0);
  facts[3] = cpus.thread_limit();
  return nullptr;
}
}

}  // namespace opkiln::torch_runtime
