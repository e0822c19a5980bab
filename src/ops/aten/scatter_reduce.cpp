#include <cmath>

#include "ops/aten/aten.h"

namespace opkiln::ops {
namespace {

enum class Reduce { kSum, kProd, kMean, kMax, kMin };

struct ScatterArgs {
  TensorView x;
  TensorView index;
  TensorView src;
  Reduce reduce = Reduce::kSum;
  bool include_self = true;
  TensorView y;
};

template <class T>
T combine(Reduce reduce, Widened<T> a, Widened<T> b) {
  if (reduce == Reduce::kMax) return T(b > a || std::isnan(b) ? b : a);
  if (reduce == Reduce::kMin) return T(b < a || std::isnan(b) ? b : a);
  using Number = std::conditional_t<std::is_integral_v<T>, uint64_t, Widened<T>>;  // It may wrap.
  return T(reduce == Reduce::kProd ? Number(a) * Number(b) : Number(a) + Number(b));
}

// Integers round down.
template <class T>
T mean_of(Widened<T> sum, int64_t count) {
  if constexpr (std::is_integral_v<T>) {
    return T(sum / count - (sum % count < 0 ? 1 : 0));
  } else {
    return T(sum / Widened<T>(count));
  }
}

// Computes y[outer, :, begin:end]. `counts` has y's shape, or is null if nothing needs it.
template <class T>
void scatter_columns(const ScatterArgs& args, int64_t outer, int64_t begin, int64_t end,
                     int64_t* counts) {
  const int64_t width = args.x.size(2);
  const auto for_each_element = [&](const TensorView& tensor, const auto& body) {
    for (int64_t row = outer * tensor.size(1); row < (outer + 1) * tensor.size(1); ++row) {
      for (int64_t column = begin; column < end; ++column) body(row * width + column, column);
    }
  };
  T* y = args.y.as<T>();
  for_each_element(args.x, [&](int64_t at, int64_t /*column*/) {
    y[at] = args.x.as<T>()[at];
    if (counts != nullptr) counts[at] = args.include_self ? 1 : 0;
  });
  for_each_element(args.src, [&](int64_t from, int64_t column) {
    const int64_t at = (outer * args.x.size(1) + args.index.as<int64_t>()[from]) * width + column;
    const T value = args.src.as<T>()[from];
    const bool is_first = counts != nullptr && counts[at]++ == 0;
    y[at] = is_first ? value : combine<T>(args.reduce, y[at], value);
  });
  if (args.reduce != Reduce::kMean || counts == nullptr) return;
  for_each_element(args.x, [&](int64_t at, int64_t /*column*/) {
    if (counts[at] > 1) y[at] = mean_of<T>(y[at], counts[at]);
  });
}

Status scatter_reduce(const ScatterArgs& args, Context& context) {
  const auto* index = args.index.as<int64_t>();
  const int64_t* const end = index + args.index.numel();
  const int64_t rows = args.x.size(1);
  const int64_t* wrong = std::find_if(index, end, [&](int64_t at) { return at < 0 || at >= rows; });
  OPKILN_REQUIRE(wrong == end, "index must be at least 0 and below %" PRId64 ", got %" PRId64, rows,
                 *wrong);
  int64_t* counts = nullptr;
  if (!args.include_self || args.reduce == Reduce::kMean) {
    OPKILN_TRY(context.scratch(counts, args.x.numel()));
  }
  const auto run =
      visit_number(args.x.dtype, [](auto zero) { return &scatter_columns<decltype(zero)>; });
  // A task owns its columns, so each result takes its values in the order of `index`.
  constexpr int64_t kColumns = 64;
  const int64_t width = args.x.size(2);
  const int64_t blocks = ceil_div(width, kColumns);
  const int64_t elements = (rows + args.src.size(1)) * std::min(width, kColumns);
  context.parallel_ranges(
      args.x.size(0) * blocks, kAtenGrain / (elements + 1), [&](int64_t task, int64_t last) {
        for (; task < last; ++task) {
          const int64_t first = task % blocks * kColumns;
          run(args, task / blocks, first, std::min(first + kColumns, width), counts);
        }
      });
  return Status::success();
}

}  // namespace

OPKILN_OP(_scatter_reduce, ScatterArgs) {
  op.doc("Reduces each src[a, m, b] into x[a, index[a, m, b], b].");
  op.input(&ScatterArgs::x, "x", "[A, N, B]", kNumbers, "The values to start from.");
  op.input(&ScatterArgs::index, "index", "[A, M, B]", DType::kInt64, "From 0 to N - 1.").constant();
  op.input(&ScatterArgs::src, "src", "[A, M, B]", dtype_of("x"), "The values to reduce.");
  op.choice(&ScatterArgs::reduce, "reduce", "sum|prod|mean|amax|amin", "How to combine them.");
  op.scalar(&ScatterArgs::include_self, "include_self",
            "Whether an element of x counts where src has values for it.");
  op.output(&ScatterArgs::y, "y", "[A, N, B]", dtype_of("x"), "The results.");
  op.kernel(Device::kCpu, scatter_reduce);
}

}  // namespace opkiln::ops
