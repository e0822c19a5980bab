#pragma once

#include "core/frame.h"
#include "core/operator.h"
#include "opkiln/context.h"
#include "opkiln/isa.h"

namespace opkiln::core {

// What a runtime lends to one call. `index` is an argument's position in Operator::args.
class Host : public Context {
 public:
  // Makes the device of `view` current. Called once, before any allocation.
  virtual Status enter_device(const TensorView& /*view*/) { return Status::success(); }

  // Called after that, and before the op's own check may read a value.
  virtual Status enter_call(const Operator& /*op*/, Frame& /*frame*/) { return Status::success(); }

  // Gives an output its data; the rest of `view` is set.
  virtual Status allocate_output(int index, TensorView& view) = 0;

  // Cuts an at_most() output down to the sizes in `view`.
  virtual Status shrink_output(int index, const TensorView& view) = 0;

  // Points `view` at a contiguous copy. This version copies on the CPU, into scratch.
  virtual Status make_contiguous(int index, TensorView& view);

  // A runtime whose tensors are all on the CPU may run another device's kernel in its place.
  virtual Status run_kernel(const Operator& /*op*/, Frame& frame,
                            const detail::KernelSpec& kernel) {
    return kernel.run(frame.args(), *this);
  }

  void* stream() const override { return nullptr; }
  void set_count(int64_t rows) final { count_ = rows; }
  int64_t count() const { return count_; }
  Isa isa() const final { return isa_; }
  void set_isa(Isa isa) { isa_ = isa; }

 protected:
  ~Host() = default;

 private:
  int64_t count_ = -1;
  Isa isa_ = Isa::kReference;
};

// The best kernel for `device` that needs no more than `isa`, or null.
const detail::KernelSpec* select_kernel(const Operator& op, Device device, Isa isa);

// Checks the inputs in `frame`, allocates the outputs and runs the kernel.
Status call(const Operator& op, Frame& frame, Host& host, Isa isa);

}  // namespace opkiln::core
