// A large output that the runtime has just allocated has no memory behind it yet, and a fault for
// each page costs more than most kernels do. Linux maps many pages in one call for two thirds of
// that, and huge pages, which NumPy also asks for, for less still. Both are only advice, so
// elsewhere, or if they fail, nothing is lost.
#pragma once

#include <cstdint>

#include "opkiln/context.h"
#include "opkiln/tensor_view.h"

namespace opkiln::cpu {

class FreshPages {
 public:
  explicit FreshPages(const TensorView& output);

  // Call it just before writing these elements, so that their pages are still in the cache.
  void map(int64_t first, int64_t count) const;

  // For a kernel that writes here and there.
  void map_all(Context& context) const;

 private:
  const TensorView& output_;
  bool are_fresh_ = false;
};

}  // namespace opkiln::cpu
