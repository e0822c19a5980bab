#include "ops/aten/aten.h"

namespace opkiln::ops {
namespace {

struct SearchArgs {
  TensorView sorted;
  TensorView values;
  bool right = false;
  TensorView places;
};

template <class T>
void search(const SearchArgs& args, int64_t begin, int64_t end) {
  const int64_t length = args.sorted.size(-1);
  for (int64_t at = begin; at < end; ++at) {
    const T* row = args.sorted.as<T>() + at / args.values.size(-1) * length;
    const Widened<T> value = args.values.as<T>()[at];
    // ATen's very steps, since with a NaN in the row the result depends on them.
    int64_t low = 0;
    for (int64_t high = length; low < high;) {
      const int64_t middle = low + (high - low) / 2;
      const Widened<T> there = row[middle];
      const bool is_left = args.right ? there > value : there >= value;
      high = is_left ? middle : high;
      low = is_left ? low : middle + 1;
    }
    args.places.as<int64_t>()[at] = low;
  }
}

Status searchsorted(const SearchArgs& args, Context& context) {
  const auto run =
      visit_number(args.sorted.dtype, [](auto zero) { return &search<decltype(zero)>; });
  context.parallel_ranges(args.values.numel(), kAtenGrain / 8,
                          [&](int64_t begin, int64_t end) { run(args, begin, end); });
  return Status::success();
}

}  // namespace

OPKILN_OP(_searchsorted, SearchArgs) {
  op.doc("Where each value would go in its row of a sorted tensor.");
  op.input(&SearchArgs::sorted, "sorted", "[..., N]", kNumbers, "Rising rows.").constant();
  op.input(&SearchArgs::values, "values", "[..., M]", dtype_of("sorted"), "What to look for.")
      .constant();
  op.scalar(&SearchArgs::right, "right", "Whether a value goes after those that equal it.");
  op.output(&SearchArgs::places, "places", "[..., M]", DType::kInt64, "From 0 to N.").constant();
  op.kernel(Device::kCpu, searchsorted);
}

}  // namespace opkiln::ops
