#include "ops/aten/aten.h"

namespace opkiln::ops {
namespace {

struct NonzeroArgs {
  TensorView mask;
  TensorView indices;
};

Status nonzero(const NonzeroArgs& args, Context& context) {
  const auto* mask = args.mask.as<uint8_t>();
  auto* indices = args.indices.as<int64_t>();
  const int64_t size = args.mask.size(0);
  int64_t count = 0;
  for (int64_t at = 0; at < size; ++at) {
    indices[count] = at;
    count += mask[at] != 0 ? 1 : 0;
  }
  context.set_count(count);
  return Status::success();
}

}  // namespace

OPKILN_OP(_nonzero, NonzeroArgs) {
  op.doc("Where a mask is true.");
  op.input(&NonzeroArgs::mask, "mask", "[N]", DType::kBool, "The mask.").constant();
  op.output(&NonzeroArgs::indices, "indices", "[at_most(N)]", DType::kInt64, "In rising order.")
      .constant();
  op.kernel(Device::kCpu, nonzero);
}

}  // namespace opkiln::ops
