// Gives an op library's kernels to ExecuTorch. Call it before a program is loaded:
//
//   opkiln::Status status = opkiln::register_with_executorch(opkiln_ops_opkiln());
#pragma once

#include <cstddef>

#include "opkiln/macros.h"
#include "opkiln/status.h"

namespace opkiln {

namespace detail {
struct OpTable;
}

// Registering a library twice does nothing. An op whose name is taken is an error, and then none
// of the library's ops are registered.
OPKILN_EXPORT Status register_with_executorch(const detail::OpTable* library);

// Why this thread's last failing opkiln kernel failed, or "". ExecuTorch itself returns only a
// code. Reading the text clears it; the pointer lasts until the thread's next call.
OPKILN_EXPORT const char* take_executorch_error();

// Null if a program that was exported for Metal runs on this machine's GPU. Otherwise it runs on
// the CPU, and this says why.
OPKILN_EXPORT const char* why_not_on_metal();

// The same for CUDA, once the op libraries are registered.
OPKILN_EXPORT const char* why_not_on_cuda();

// Takes the bytes of a .pte that failed to load. Returns a line for each operator or delegate that
// it needs and that is not registered, with what to link; "" if there is none or the file is
// unreadable. The pointer lasts until the thread's next call.
OPKILN_EXPORT const char* explain_missing_operators(const void* program, size_t size);

}  // namespace opkiln

// Declares opkiln_ops_<name>(), which returns the op library of that namespace.
#define OPKILN_DECLARE_LIBRARY(name) \
  extern "C" OPKILN_EXPORT const ::opkiln::detail::OpTable* opkiln_ops_##name()

OPKILN_DECLARE_LIBRARY(opkiln);
