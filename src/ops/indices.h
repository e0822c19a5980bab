#pragma once

#include <cinttypes>

#include "opkiln/op.h"

namespace opkiln::ops {

// `view` is int64.
inline Status check_indices(const char* name, const TensorView& view, int64_t count) {
  // Reading them on a GPU would cost a synchronization, so kernels there guard each index instead.
  for (int64_t at = 0, end = view.device == Device::kCpu ? view.numel() : 0; at < end; ++at) {
    const int64_t index = view.as<int64_t>()[at];
    OPKILN_REQUIRE(index >= 0 && index < count, "%s must be from 0 to %" PRId64 ", got %" PRId64,
                   name, count - 1, index);
  }
  return Status::success();
}

}  // namespace opkiln::ops
