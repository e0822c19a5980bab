// Registers op libraries with ExecuTorch, and turns its kernel calls into core::call.
#include "opkiln/executorch.h"

#include <executorch/runtime/core/event_tracer_hooks.h>
#include <executorch/runtime/kernel/kernel_runtime_context.h>
#include <executorch/runtime/kernel/operator_registry.h>
#include <executorch/runtime/kernel/thread_parallel_interface.h>
#include <executorch/runtime/platform/runtime.h>

#include <string>

#include "core/call.h"
#include "core/registry.h"
#include "runtimes/cuda/driver.h"
#include "runtimes/executorch/adapter.h"
#include "runtimes/executorch/delegate.h"
#include "runtimes/executorch/dtypes.h"
#include "runtimes/executorch/needs.h"
#include "runtimes/executorch/tensors.h"
#include "runtimes/executorch/threads.h"
#include "runtimes/metal/gpu.h"

#if defined(OPKILN_EXECUTORCH_METAL)
#include "runtimes/metal/offload.h"
#endif

namespace opkiln {
namespace executorch_runtime {
namespace {

namespace et = ::executorch::runtime;
using core::Argument;
using core::Kind;
using ::executorch::aten::Tensor;
using Stack = et::Span<et::EValue*>;

// The size of ExecuTorch's registry, which aborts when it overflows.
#if defined(MAX_KERNEL_NUM)
constexpr size_t kRegistryCapacity = MAX_KERNEL_NUM;
#else
constexpr size_t kRegistryCapacity = 2000;
#endif

thread_local std::string last_error;

// A stack holds the inputs, the outputs, and a slot for the returned value. A program that was
// exported before the op gained its last inputs has fewer, so outputs count from the end.
et::EValue& output_of(const core::Operator& op, Stack stack, int index) {
  return *stack[stack.size() - 1 - (op.args.size() - index)];
}

class ExecuTorchHost final : public core::Host {
 public:
  ExecuTorchHost(const core::Operator& op, et::KernelRuntimeContext& context, Stack stack)
      : op_(op), context_(context), stack_(stack) {}

  int threads() const override {
    if (threads_ == 0) threads_ = std::max(pool_size(), 1);
    return threads_;
  }

  Status allocate_output(int index, TensorView& view) override {
    const char* name = op_.args[index].name;
    OPKILN_REQUIRE(output(index).isTensor(), "the program gives no tensor for %s", name);
    return prepare_output(output(index).toTensor(), name, view);
  }

  Status shrink_output(int index, const TensorView& view) override {
    return resize(output(index).toTensor(), op_.args[index].name, view);
  }

#if defined(OPKILN_EXECUTORCH_METAL)
  metal::Encoder* metal_encoder() override { return &offload_; }

  Status run_kernel(const core::Operator& op, core::Frame& frame,
                    const detail::KernelSpec& kernel) override {
    return offload_.run(op, frame, kernel);
  }

 private:
  metal::Offload offload_{*this};
#endif

 private:
  et::EValue& output(int index) const { return output_of(op_, stack_, index); }

  void* borrow(int64_t bytes) override {
    const et::Result<void*> memory = context_.allocate_temp(bytes, kScratchAlignment);
    return memory.ok() ? *memory : nullptr;
  }

  void run_workers(int workers, void* data, Work work) override {
    run_on_pool(workers, data, work);
  }

  const core::Operator& op_;
  et::KernelRuntimeContext& context_;
  Stack stack_;
  mutable int threads_ = 0;
};

Status read_tensor(const Tensor& tensor, const Argument& arg, core::Frame& frame) {
  TensorView* view = nullptr;
  OPKILN_TRY(frame.emplace_tensor(arg, tensor.dim(), view));
  return describe(tensor, arg.name, *view);
}

Status read_list(::executorch::aten::ArrayRef<int64_t> values, const Argument& arg,
                 core::Frame& frame) {
  IntList* list = nullptr;
  OPKILN_TRY(frame.emplace_list(arg, values.size(), list));
  std::copy(values.begin(), values.end(), list->values);
  return Status::success();
}

Status read_tensors(::executorch::aten::ArrayRef<Tensor> tensors, const Argument& arg,
                    core::Frame& frame) {
  OPKILN_TRY(frame.emplace_tensor_list(arg, tensors.size()));
  for (const Tensor& tensor : tensors) OPKILN_TRY(read_tensor(tensor, arg, frame));
  return Status::success();
}

template <class T>
Status assign(const Argument& arg, core::Frame& frame, T value) {
  frame.emplace<T>(arg) = value;
  return Status::success();
}

// Each tag is tested first, because EValue's accessors abort on the wrong one.
Status read_argument(const et::EValue& value, const Argument& arg, core::Frame& frame) {
  if (arg.optional && value.isNone()) return Status::success();
  const Kind kind = arg.kind;
  if (kind == Kind::kTensor && value.isTensor()) return read_tensor(value.toTensor(), arg, frame);
  if (kind == Kind::kTensorList && value.isTensorList()) {
    return read_tensors(value.toTensorList(), arg, frame);
  }
  if (kind == Kind::kChoice && value.isString()) return frame.set_choice(arg, value.toString());
  if (kind == Kind::kIntList && value.isIntList()) return read_list(value.toIntList(), arg, frame);
  if (kind == Kind::kInt && value.isInt()) return assign(arg, frame, value.toInt());
  if (kind == Kind::kBool && value.isBool()) return assign(arg, frame, value.toBool());
  if (kind == Kind::kFloat && value.isDouble()) return assign(arg, frame, value.toDouble());
  if (kind == Kind::kFloat && value.isInt()) {
    return assign(arg, frame, static_cast<double>(value.toInt()));
  }
  if (kind == Kind::kDType && value.isInt()) {
    return assign(arg, frame, from_scalar_type(value.toScalarType()));
  }
  return Status::error("the program gives %s a value of the wrong type", arg.name);
}

Status run(const core::Operator& op, et::KernelRuntimeContext& context, Stack stack) {
  const int given = static_cast<int>(stack.size()) - op.output_count() - 1;
  OPKILN_REQUIRE(given >= 0 && given <= op.input_count &&
                     (given == op.input_count || op.args[given].default_value != nullptr),
                 "the program passes %zu values, not %zu; it was exported with another version of "
                 "this op",
                 stack.size(), op.args.size() + 1);
  core::Frame frame(op);
  for (int index = 0; index < op.input_count; ++index) {
    const Argument& arg = op.args[index];
    OPKILN_TRY(index < given ? read_argument(*stack[index], arg, frame) : frame.set_default(arg));
  }
  ExecuTorchHost host(op, context, stack);
  return core::call(op, frame, host, registry().isa());
}

// Names the call for a profiler as ExecuTorch's own kernels do, and adds the last sizes of its
// first input and last output, which tell one layer from another.
Status run_traced(const core::Operator& op, et::KernelRuntimeContext& context, Stack stack) {
  const auto width = [&](size_t index) {
    const bool has_one =
        index < stack.size() && stack[index]->isTensor() && stack[index]->toTensor().dim() > 0;
    return has_one ? static_cast<int>(stack[index]->toTensor().sizes().back()) : 1;
  };
  char name[160];
  std::snprintf(name, sizeof(name), "native_call_%s %d -> %d", op.out_name.c_str(), width(0),
                width(stack.size() - 2));
  const et::internal::EventTracerProfileOpScope event(context.internal_event_tracer(), name);
  return run(op, context, stack);
}

__attribute__((noinline)) void run_slot(int slot, et::KernelRuntimeContext& context, Stack stack) {
  const core::Operator& op = registry().at(slot);
  const bool is_traced = context.internal_event_tracer() != nullptr;
  const Status status = is_traced ? run_traced(op, context, stack) : run(op, context, stack);
  if (status.ok()) return;
  report_error(op.full_name + ": " + status.message());
  context.fail(et::Error::InvalidArgument);
}

template <int Slot>
struct Trampoline {
  static void run(et::KernelRuntimeContext& context, Stack stack) {
    run_slot(Slot, context, stack);
  }
};

// ExecuTorch aborts on a second kernel of one name.
bool is_taken(const core::Operator& op) { return has_kernel(op.out_name); }

Status install(const core::Operator& op, int slot) {
  const et::Kernel kernel(op.out_name.c_str(), core::kTrampolines<Trampoline>[slot]);
  OPKILN_REQUIRE(et::get_registered_kernels().size() < kRegistryCapacity &&
                     et::register_kernel(kernel) == et::Error::Ok,
                 "ExecuTorch's registry has no room for %s", op.out_name.c_str());
  return Status::success();
}

}  // namespace

core::Registry& registry() {
  static auto* instance = new core::Registry;
  return *instance;
}

void report_error(std::string text) {
  last_error = std::move(text);
  ET_LOG(Error, "%s", last_error.c_str());
}

}  // namespace executorch_runtime

Status register_with_executorch(const detail::OpTable* library) {
  namespace adapter = executorch_runtime;
  ::executorch::runtime::runtime_init();
  OPKILN_TRY(adapter::register_delegates());
  return adapter::registry().add(
      library, {adapter::is_taken, adapter::install, core::BackwardOps::kMayBeAbsent});
}

const char* take_executorch_error() {
  thread_local std::string taken;
  taken = std::exchange(executorch_runtime::last_error, {});
  return taken.c_str();
}

const char* why_not_on_metal() { return metal::gpu::why_unavailable(); }

const char* why_not_on_cuda() {
  const bool has_kernels = executorch_runtime::registry().serves(Device::kCuda);
  return has_kernels ? cuda::why_unavailable() : "opkiln was built without CUDA";
}

const char* explain_missing_operators(const void* program, size_t size) {
  thread_local std::string text;
  text.clear();
  std::vector<executorch_runtime::Need> needs;
  if (!executorch_runtime::find_needs(program, size, needs).ok()) return "";
  for (const executorch_runtime::Need& need : needs) {
    if (need.is_registered) continue;
    text += text.empty() ? "missing " : "\nmissing ";
    text += (need.is_delegate ? "delegate " : "operator ") + need.name + ": " + need.remedy;
  }
  return text.c_str();
}

// Python reaches these through ctypes.
extern "C" {

// Returns null, or why it failed.
OPKILN_EXPORT const char* opkiln_executorch_register(const detail::OpTable* library) {
  thread_local std::string error;
  const Status status = register_with_executorch(library);
  error = status.message();
  return status.ok() ? nullptr : error.c_str();
}

// The first line is empty, or says what is wrong with the file. Each other line is a need.
OPKILN_EXPORT const char* opkiln_executorch_list_needs(const void* program, size_t size) {
  thread_local std::string text;
  std::vector<executorch_runtime::Need> needs;
  text = executorch_runtime::find_needs(program, size, needs).message();
  for (const executorch_runtime::Need& need : needs) {
    text += "\n" + need.name + (need.is_registered ? "\t1" : "\t0") +
            (need.is_delegated ? "\t1\t" : "\t0\t") + need.remedy;
  }
  return text.c_str();
}
}

}  // namespace opkiln
