#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <tuple>

#include "ops/aten/aten.h"

namespace opkiln::ops {
namespace {

struct SortArgs {
  TensorView x;
  int64_t dim = -1;
  bool descending = false;
  TensorView values;
  TensorView indices;
};

struct Entry {
  int64_t key;
  int64_t index;
};

// An integer in the order of the values. NaN is the greatest, and the two zeros are equal.
template <class T>
int64_t key_of(T value) {
  if constexpr (std::is_integral_v<T>) {
    return value;
  } else {
    const double wide = Widened<T>(value);
    const auto magnitude =
        bit_cast<int64_t>(std::isnan(wide) ? std::numeric_limits<double>::quiet_NaN() : wide) &
        INT64_MAX;
    return wide < 0 ? -magnitude : magnitude;
  }
}

// Sorts by key and then by index. Returns whichever of the two buffers holds the result.
const Entry* sort_entries(Entry* entries, Entry* spare, int64_t count) {
  constexpr int64_t kFewestForRadix = 128;
  const auto before = [](const Entry& a, const Entry& b) {
    return std::tie(a.key, a.index) < std::tie(b.key, b.index);
  };
  if (count < kFewestForRadix) {
    std::sort(entries, entries + count, before);
    return entries;
  }
  // A radix sort of each key's distance from the least, which skips the bits that none sets.
  const auto least = static_cast<uint64_t>(std::min_element(entries, entries + count, before)->key);
  const auto distance = [&](const Entry& entry) {
    return static_cast<uint64_t>(entry.key) - least;
  };
  uint64_t bits = 0;
  for (int64_t at = 0; at < count; ++at) bits |= distance(entries[at]);
  while (bits != 0) {
    const int shift = __builtin_ctzll(bits);
    const auto digit = [&](const Entry& entry) { return (distance(entry) >> shift) & 255U; };
    std::array<int64_t, 257> starts = {};
    for (int64_t at = 0; at < count; ++at) ++starts[digit(entries[at]) + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int64_t at = 0; at < count; ++at) spare[starts[digit(entries[at])]++] = entries[at];
    std::swap(entries, spare);
    bits &= ~(uint64_t{255} << shift);
  }
  return entries;
}

template <class T>
void sort_line(const SortArgs& args, const Lines& lines, int64_t line, Entry* entries) {
  const int64_t start = lines.start(line);
  const T* x = args.x.as<T>() + start;
  for (int64_t at = 0; at < lines.length; ++at) {
    const int64_t key = key_of(x[at * lines.step]);
    entries[at] = {args.descending ? ~key : key, at};
  }
  const Entry* sorted = sort_entries(entries, entries + lines.length, lines.length);
  for (int64_t at = 0; at < lines.length; ++at) {
    args.values.as<T>()[start + at * lines.step] = x[sorted[at].index * lines.step];
    args.indices.as<int64_t>()[start + at * lines.step] = sorted[at].index;
  }
}

Status sort(const SortArgs& args, Context& context) {
  const Lines lines(args.x, args.dim);
  if (lines.count == 0) return Status::success();
  const int64_t grain = ceil_div(kAtenGrain / 8, lines.length);
  const int64_t tasks = ceil_div(lines.count, grain);
  Entry* entries = nullptr;
  OPKILN_TRY(
      context.scratch(entries, 2 * lines.length * std::min<int64_t>(context.threads(), tasks)));
  const auto run = visit_number(args.x.dtype, [](auto zero) { return &sort_line<decltype(zero)>; });
  context.parallel_for(tasks, [&](int64_t task, int worker) {
    for (int64_t line = task * grain; line < std::min((task + 1) * grain, lines.count); ++line) {
      run(args, lines, line, entries + 2 * lines.length * worker);
    }
  });
  return Status::success();
}

}  // namespace

OPKILN_OP(_sort, SortArgs) {
  op.doc("A stable sort along one dimension. NaN is the greatest value.");
  op.input(&SortArgs::x, "x", "[...]", kNumbers | DType::kBool, "The values.");
  op.scalar(&SortArgs::dim, "dim", "The dimension to sort along.");
  op.scalar(&SortArgs::descending, "descending", "Whether the greatest comes first.");
  op.output(&SortArgs::values, "values", "[...]", dtype_of("x"), "The values in order.");
  op.output(&SortArgs::indices, "indices", "[...]", DType::kInt64, "Where each was.").constant();
  op.stands_for("aten::sort");
  op.stands_for("aten::sort.stable(x, _, dim, descending)");
  op.check(check_dim<SortArgs>);
  op.kernel(Device::kCpu, sort);
}

}  // namespace opkiln::ops
