#include <algorithm>

#include "kernels/metal/arguments.h"
#include "ops/key_sort/key_sort.h"
#include "ops/nms/nms.h"
#include "ops/nms/nms_batches.h"

OPKILN_METAL_SHADER(kShader, nms);

namespace opkiln::ops {
namespace {

using namespace nms_batches;

Status expect_work(const NmsArgs& args, Context& context) {
  const auto count = static_cast<double>(args.boxes.size(0));
  return metal::expect_work(context, count * count / 2);
}

// Also fills `keep` with -1.
Status sort_by_score(const NmsArgs& args, TensorView& keys, Context& context) {
  const int64_t count = args.scores.size(0);
  OPKILN_TRY(metal::scratch(context, keys, DType::kInt64, count));
  OPKILN_TRY(metal::launch(context, kShader, "nms_make_keys", metal::grid_of(count),
                           {args.scores, keys, args.keep, metal::dtypes_of(args.scores), count}));
  TensorView spare;
  OPKILN_TRY(metal::scratch(context, spare, DType::kInt64, count));
  return sort_keys(context, keys, spare);
}

Status suppress(const NmsArgs& args, const TensorView& kept, Context& context) {
  const int64_t count = args.boxes.size(0);
  const auto threshold = round_threshold_down<float>(args.iou_threshold);
  TensorView keys;
  TensorView rivals;
  OPKILN_TRY(metal::launch(context, kShader, "nms_start", {{1}, {1}}, {kept}));
  OPKILN_TRY(sort_by_score(args, keys, context));
  OPKILN_TRY(metal::scratch(context, rivals, DType::kInt32, (kWords + kShares) * kBatch));
  for (int64_t first = 0; first < count; first += kBatch) {
    const metal::Int2 batch(first, std::min<int64_t>(count - first, kBatch));
    const int shares = first == 0 ? 0 : kShares;
    const int64_t rows = first == 0 ? ceil_div(batch.y, 32) : kWords + shares;
    OPKILN_TRY(metal::launch(context, kShader, "nms_test_batch",
                             {{ceil_div(batch.y, kThreads), rows}, {kThreads}},
                             {args.boxes, args.idxs, keys, args.keep, kept, rivals,
                              metal::dtypes_of(args.boxes, args.idxs), threshold, batch, shares}));
    OPKILN_TRY(metal::launch(context, kShader, "nms_settle_batch", {{1}, {tiles::kLanes}},
                             {keys, rivals, args.keep, kept, batch, shares}));
  }
  return Status::success();
}

Status nms_padded(const NmsArgs& args, Context& context) {
  OPKILN_TRY(expect_work(args, context));
  return suppress(args, args.count, context);
}

Status nms(const NmsArgs& args, Context& context) {
  OPKILN_TRY(expect_work(args, context));
  TensorView kept;
  OPKILN_TRY(metal::scratch(context, kept, DType::kInt64, 1));
  OPKILN_TRY(suppress(args, kept, context));
  int64_t count = 0;
  OPKILN_TRY(metal::read(context, kept, count));
  context.set_count(count);
  return Status::success();
}

}  // namespace

OPKILN_METAL_KERNEL(nms, NmsArgs, nms)
OPKILN_METAL_KERNEL(nms_padded, NmsArgs, nms_padded)

}  // namespace opkiln::ops
