#include "core/call.h"

#include <cinttypes>
#include <cstring>

#include "core/checks.h"

namespace opkiln::core {
namespace {

Status missing_kernel(const Operator& op, Device device) {
  const char* remedy = device != Device::kCuda ? ""
                                               : ". If it was built without CUDA, reinstall it "
                                                 "where nvcc is on the PATH, with pip's option "
                                                 "-Ccmake.define.OPKILN_CUDA=ON";
  return Status::error("this build of %s has no %s kernel for it; move the tensors to the CPU%s",
                       op.library.c_str(), name_of(device), remedy);
}

// Two elements at one address would make the result depend on the order of the writes.
Status check_writable(const Argument& arg, const TensorView& view) {
  OPKILN_REQUIRE(arg.any_strides || view.is_contiguous(),
                 "%s is written in place, so it must be contiguous", arg.name);
  for (int dim = 0; dim < view.rank; ++dim) {
    OPKILN_REQUIRE(view.sizes[dim] <= 1 || view.strides[dim] != 0 || view.numel() == 0,
                   "%s is written in place, so it can't be an expanded tensor", arg.name);
  }
  return Status::success();
}

Status prepare_tensor(const Argument& arg, int index, TensorView& view, Host& host) {
  if (arg.is_output()) return host.allocate_output(index, view);
  if (arg.role == Role::kMutated) return check_writable(arg, view);
  if (arg.any_strides || view.is_contiguous()) return Status::success();
  return host.make_contiguous(index, view);
}

}  // namespace

Status Host::make_contiguous(int /*index*/, TensorView& view) {
  const int64_t element = size_of(view.dtype);
  char* copy = nullptr;
  OPKILN_TRY(scratch(copy, view.numel() * element));
  const int64_t length = view.size(-1);
  parallel_ranges(view.rows(), ceil_div(16384, length), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const char* source = view.as<char>() + view.offset_of(row * length) * element;
      for (int64_t column = 0; column < length; ++column) {
        std::memcpy(copy + (row * length + column) * element,
                    source + column * view.stride(-1) * element, element);
      }
    }
  });
  view.data = copy;
  set_contiguous_strides(view);
  return Status::success();
}

const detail::KernelSpec* select_kernel(const Operator& op, Device device, Isa isa) {
  const detail::KernelSpec* best = nullptr;
  for (const detail::KernelSpec& kernel : op.spec->kernels) {
    if (kernel.device != device || kernel.isa > level_of(isa)) continue;
    if (best == nullptr || kernel.isa > best->isa) best = &kernel;
  }
  return best;
}

Status call(const Operator& op, Frame& frame, Host& host, Isa isa) {
  OPKILN_TRY(check_inputs_and_shape_outputs(op, frame));
  const TensorView& lead = *frame.tensors(leading_tensor(op)).first;
  const detail::KernelSpec* kernel = select_kernel(op, lead.device, isa);
  if (kernel == nullptr) return missing_kernel(op, lead.device);
  OPKILN_TRY(host.enter_device(lead));
  OPKILN_TRY(host.enter_call(op, frame));
  host.set_isa(isa);

  const auto prepare = [&](int begin, int end) {
    for (int index = begin; index < end; ++index) {
      const Argument& arg = op.args[index];
      for (TensorView& view : frame.tensors(arg)) {
        OPKILN_TRY(prepare_tensor(arg, index, view, host));
      }
    }
    return Status::success();
  };
  const auto arg_count = static_cast<int>(op.args.size());
  OPKILN_TRY(prepare(0, op.input_count));
  if (op.spec->check.function != nullptr) OPKILN_TRY(op.spec->check(frame.args(), host));
  OPKILN_TRY(prepare(op.input_count, arg_count));
  OPKILN_TRY(host.run_kernel(op, frame, *kernel));

  for (int index = op.input_count; index < arg_count; ++index) {
    const Argument& arg = op.args[index];
    if (!arg.has_count()) continue;
    TensorView& view = *frame.find<TensorView>(arg);
    OPKILN_REQUIRE(host.count() >= 0 && host.count() <= view.sizes[0],
                   "its kernel must call Context::set_count with 0 to %" PRId64 " rows of %s",
                   view.sizes[0], arg.name);
    view.sizes[0] = host.count();
    OPKILN_TRY(host.shrink_output(index, view));
  }
  return Status::success();
}

}  // namespace opkiln::core
