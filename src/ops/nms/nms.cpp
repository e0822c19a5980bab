#include "ops/nms/nms.h"

#include <algorithm>
#include <cinttypes>
#include <numeric>

namespace opkiln::ops {
namespace {

constexpr int64_t kMaxBoxes = 1 << 24;

Status check_nms(const NmsArgs& args, Context& /*context*/) {
  OPKILN_REQUIRE(args.boxes.size(0) <= kMaxBoxes, "boxes can have at most 2^24 rows, got %" PRId64,
                 args.boxes.size(0));
  return Status::success();
}

template <class Real>
bool suppresses(const NmsArgs& args, int64_t a, int64_t b) {
  if (args.idxs && load_category(args.idxs->data, args.idxs->dtype, a) !=
                       load_category(args.idxs->data, args.idxs->dtype, b)) {
    return false;
  }
  return intersection_over_union(load_box<Real>(args.boxes.data, args.boxes.dtype, a),
                                 load_box<Real>(args.boxes.data, args.boxes.dtype, b)) >
         args.iou_threshold;
}

Status nms_reference(const NmsArgs& args, Context& context) {
  const int64_t count = args.boxes.size(0);
  auto* order = args.keep.as<int64_t>();
  std::iota(order, order + count, 0);
  std::sort(order, order + count, [&](int a, int b) {
    return comes_before(load_number<double>(args.scores.data, args.scores.dtype, a), a,
                        load_number<double>(args.scores.data, args.scores.dtype, b), b);
  });
  const auto test = args.boxes.dtype == DType::kFloat64 ? suppresses<double> : suppresses<float>;
  int64_t kept = 0;
  for (int64_t rank = 0; rank < count; ++rank) {
    const int64_t box = order[rank];
    if (std::none_of(order, order + kept, [&](int64_t other) { return test(args, other, box); })) {
      order[kept++] = box;
    }
  }
  finish_nms(args, kept, context);
  return Status::success();
}

void declare_inputs(Op<NmsArgs>& op) {
  op.input(&NmsArgs::boxes, "boxes", "[N, 4]", kReals, "Rows of (x1, y1, x2, y2).").constant();
  op.input(&NmsArgs::scores, "scores", "[N]", kReals,
           "Higher ones win. NaN is the highest, and of equal ones the lower index wins.")
      .constant();
  op.scalar(&NmsArgs::iou_threshold, "iou_threshold",
            "A box is dropped if its intersection over union with a kept one exceeds this.");
  op.input(&NmsArgs::idxs, "idxs", "[N]", kNumbers,
           "Categories. If given, a box suppresses only those of its own.")
      .defaults_to("None")
      .constant();
  op.check(check_nms);
  op.kernel(Device::kCpu, nms_reference);
  op.kernel(OPKILN_SIMD_VERSIONS(nms));
}

}  // namespace

void finish_nms(const NmsArgs& args, int64_t kept, Context& context) {
  if (!args.is_padded()) return context.set_count(kept);
  std::fill_n(args.keep.as<int64_t>() + kept, args.keep.size(0) - kept, -1);
  *args.count.as<int64_t>() = kept;
}

OPKILN_OP(nms, NmsArgs) {
  op.doc("Non-maximum suppression: drops each box that overlaps a kept one of a higher score.");
  declare_inputs(op);
  op.output(&NmsArgs::keep, "keep", "[at_most(N)]", DType::kInt64,
            "The indices of the kept boxes, by falling score.")
      .constant();
  op.stands_for("torchvision::nms");
}

OPKILN_OP(nms_padded, NmsArgs) {
  op.doc("As nms, with outputs of a fixed size, so that a GPU needs no synchronization.");
  declare_inputs(op);
  op.output(&NmsArgs::keep, "keep", "[N]", DType::kInt64,
            "The indices of the kept boxes, by falling score, and then -1.")
      .constant();
  op.output(&NmsArgs::count, "count", "[]", DType::kInt64, "How many were kept.").constant();
}

}  // namespace opkiln::ops
