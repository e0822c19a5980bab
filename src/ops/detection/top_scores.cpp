#include <algorithm>

#include "opkiln/op.h"

namespace opkiln::ops {
namespace {

struct TopScoresArgs {
  TensorView scores;
  double threshold = 0;
  int64_t k = 0;
  TensorView values;
  TensorView indices;
};

struct Candidate {
  float score;
  int64_t index;

  bool operator<(const Candidate& other) const {
    return score > other.score || (score == other.score && index < other.index);
  }
};

// Leaves a column's best `k` in order in `found`, which has room for 2k, and returns their number.
template <class T>
int64_t best_of_column(const TopScoresArgs& args, int64_t column, int64_t k, Candidate* found) {
  const T* scores = args.scores.as<T>();
  const int64_t step = args.scores.size(1);
  const int64_t end = args.scores.numel();
  float bar = T(static_cast<float>(args.threshold));  // PyTorch compares in the tensor's dtype.
  int64_t count = 0;
  for (int64_t index = column; index < end; index += step) {
    const float score = scores[index];
    if (!(score > bar)) continue;
    found[count++] = {score, index};
    if (count < 2 * k) continue;
    std::nth_element(found, found + k - 1, found + count);
    bar = found[k - 1].score;
    count = k;
  }
  std::nth_element(found, found + std::min(count, k), found + count);
  count = std::min(count, k);
  std::sort(found, found + count);
  return count;
}

Status top_scores(const TopScoresArgs& args, Context& context) {
  const int64_t k = std::min(args.k, args.scores.size(0));
  const int64_t columns = k == 0 ? 0 : args.scores.size(1);
  Candidate* found = nullptr;
  int64_t* counts = nullptr;
  OPKILN_TRY(context.scratch(found, columns * 2 * k));
  OPKILN_TRY(context.scratch(counts, columns));
  const auto search =
      visit_float(args.scores.dtype, [](auto zero) { return &best_of_column<decltype(zero)>; });
  context.parallel_for(columns, [&](int64_t column, int /*worker*/) {
    counts[column] = search(args, column, k, found + column * 2 * k);
  });
  int64_t kept = 0;
  for (int64_t column = 0; column < columns; ++column) {
    for (int64_t rank = 0; rank < counts[column]; ++rank, ++kept) {
      const Candidate& candidate = found[column * 2 * k + rank];
      store_float(args.values.data, args.values.dtype, kept, candidate.score);
      args.indices.as<int64_t>()[kept] = candidate.index;
    }
  }
  context.set_count(kept);
  return Status::success();
}

}  // namespace

OPKILN_OP(_top_scores, TopScoresArgs) {
  op.doc("A detector's candidates: the best k scores of each column that exceed a threshold.");
  op.input(&TopScoresArgs::scores, "scores", "[N, C]", kFloats, "The scores.").constant();
  op.scalar(&TopScoresArgs::threshold, "threshold", "A score must be greater than this.");
  op.scalar(&TopScoresArgs::k, "k", "The most to keep of a column.").range(0, INT64_MAX);
  op.output(&TopScoresArgs::values, "values", "[at_most(C * min(k, N))]", dtype_of("scores"),
            "By column, and then falling. Of equal ones, the lower index comes first.")
      .constant();
  op.output(&TopScoresArgs::indices, "indices", "[at_most(C * min(k, N))]", DType::kInt64,
            "Where each is, as row * C + column.")
      .constant();
  op.kernel(Device::kCpu, top_scores);
}

}  // namespace opkiln::ops
