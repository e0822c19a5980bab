#include "ops/key_sort/key_sort.h"

#include <utility>

#include "kernels/metal/tiles.h"

OPKILN_METAL_SHADER(kShader, key_sort);

namespace opkiln::ops {

Status sort_keys(Context& context, TensorView& keys, TensorView& spare) {
  const int64_t count = keys.numel();
  const metal::Grid grid = {{ceil_div(count, tiles::kRowThreads)}, {tiles::kRowThreads}};
  OPKILN_TRY(metal::launch(context, kShader, "sort_runs", grid, {keys, count}));
  for (int64_t run = tiles::kRowThreads; run < count; run *= 2) {
    OPKILN_TRY(metal::launch(context, kShader, "merge_runs", grid, {keys, spare, count, run}));
    std::swap(keys, spare);
  }
  return Status::success();
}

}  // namespace opkiln::ops
