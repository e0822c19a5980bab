#include "ops/dense_linear/dense_linear.h"

#include <algorithm>

#include "kernels/cpu/blocking.h"
#include "kernels/cpu/panel_gemm.h"
#include "kernels/cpu/transpose.h"
#include "kernels/cpu/tuning.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using cpu::OPKILN_SIMD::FloatRows;
using cpu::OPKILN_SIMD::kPanelWidth;
using simd::F32;
using simd::kLanes;

// With more, turning the weights into panels pays.
constexpr int64_t kMostStreamedTokens = 8;
constexpr int kStreams = 4;

template <class T>
class Panels final : public cpu::OPKILN_SIMD::PanelSource {
 public:
  explicit Panels(const TensorView& weight) : weight_(weight) {}

  void fill(int64_t first_output, int64_t first_input, int depth, float* panel) const override {
    const int64_t columns = weight_.size(1);
    const int64_t outputs = std::min<int64_t>(kPanelWidth, weight_.size(0) - first_output);
    if (outputs < kPanelWidth) std::fill_n(panel, depth * kPanelWidth, 0.0F);
    cpu::OPKILN_SIMD::copy_transposed(weight_.as<T>() + first_output * columns + first_input,
                                      columns, panel, kPanelWidth, outputs, depth);
  }

 private:
  const TensorView& weight_;
};

template <class T>
void dot_rows(const T* const (&rows)[kStreams], const float* x, int64_t columns, int64_t ahead,
              float* sums) {
  constexpr int kLineValues = 64 / sizeof(T);
  F32 partial[kStreams] = {};
  int64_t k = 0;
  for (; k + kLineValues <= columns; k += kLineValues) {
    OPKILN_UNROLL
    for (int s = 0; s < kStreams; ++s) cpu::OPKILN_SIMD::prefetch(rows[s] + k, ahead, 1);
    OPKILN_UNROLL
    for (int at = 0; at < kLineValues; at += kLanes) {
      const F32 values = simd::load(x + k + at);
      OPKILN_UNROLL
      for (int s = 0; s < kStreams; ++s) {
        partial[s] = simd::fma(simd::load(rows[s] + k + at), values, partial[s]);
      }
    }
  }
  OPKILN_UNROLL
  for (int s = 0; s < kStreams; ++s) sums[s] = simd::reduce_sum(partial[s]);
  for (; k < columns; ++k) {
    for (int s = 0; s < kStreams; ++s) sums[s] += static_cast<float>(rows[s][k]) * x[k];
  }
}

// Memory sets the pace, so a task reads its rows as several runs at once.
template <class T>
Status stream(const DenseLinearArgs& args, Context& context) {
  const int64_t tokens = args.y.rows();
  const int64_t outputs = args.weight.size(0);
  const int64_t columns = args.weight.size(1);
  float* x = nullptr;
  OPKILN_TRY(context.scratch(x, tokens * columns));
  for (int64_t t = 0; t < tokens; ++t) FloatRows(args.x).load(t, 0, columns, x + t * columns);

  const int64_t ahead = cpu::OPKILN_SIMD::tuning().prefetch_distance(kStreams);
  const cpu::ShrinkingTasks tasks(outputs, columns * int64_t{sizeof(T)}, context.threads());
  context.parallel_for(tasks.count(), [&](int64_t task, int /*worker*/) {
    const auto [begin, end] = tasks.range(task);
    const int64_t spacing = ceil_div(end - begin, kStreams);
    for (int64_t first = begin; first < begin + spacing; ++first) {
      int64_t row_indices[kStreams];
      const T* rows[kStreams];
      for (int s = 0; s < kStreams; ++s) {
        row_indices[s] =
            std::min(first + s * spacing, end - 1);  // A run that ends early repeats a row.
        rows[s] = args.weight.as<T>() + row_indices[s] * columns;
      }
      for (int64_t t = 0; t < tokens; ++t) {
        float sums[kStreams];
        dot_rows(rows, x + t * columns, columns, ahead, sums);
        for (int s = 0; s < kStreams; ++s) {
          if (args.bias) sums[s] += load_float(args.bias->data, args.bias->dtype, row_indices[s]);
          store_float(args.y.data, args.y.dtype, t * outputs + row_indices[s], sums[s]);
        }
      }
    }
  });
  return Status::success();
}

}  // namespace

Status dense_linear(const DenseLinearArgs& args, Context& context) {
  if (args.y.numel() == 0) return Status::success();
  return visit_float(args.weight.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (args.y.rows() <= kMostStreamedTokens) return stream<T>(args, context);
    return panel_gemm(FloatRows(args.x), Panels<T>(args.weight), args.bias, FloatRows(args.y),
                      context);
  });
}

}  // namespace opkiln::ops::OPKILN_SIMD
