// The vectors hold a head's channels, which share each point's geometry.
#include <algorithm>

#include "kernels/cpu/float_rows.h"
#include "kernels/cpu/fresh_pages.h"
#include "ops/ms_deform_attn/ms_deform_attn.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using cpu::OPKILN_SIMD::FloatRows;
using cpu::OPKILN_SIMD::prefetch;
using simd::F32;
using simd::kLanes;

// A pixel that a row reads.
struct Tap {
  int64_t offset;
  float weight;
};

template <int Vectors, class T>
OPKILN_ALWAYS_INLINE void sum_taps(const T* value, const Tap* taps, const Tap* end, T* output) {
  F32 sums[Vectors] = {};
  for (; taps < end; ++taps) {
    OPKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[v] = simd::fma(simd::load(value + taps->offset + v * kLanes), simd::splat(taps->weight),
                          sums[v]);
    }
  }
  OPKILN_UNROLL
  for (int v = 0; v < Vectors; ++v) simd::store(output + v * kLanes, sums[v]);
}

const Tap* list_taps(const DeformAttnArgs& args, int64_t row, Tap* next) {
  const int64_t start = args.value_start(row);
  const int64_t step = args.heads() * args.depth();
  args.for_each_point<float>(row, [&](int64_t point, int64_t first_pixel, const auto& at) {
    const auto weight = element<float>(args.weights, point);
    at.for_each_corner([&](const Corner<float>& corner) {
      *next++ = {start + (first_pixel + corner.pixel) * step, weight * corner.weight};
    });
  });
  return next;
}

template <class T>
void attend(const DeformAttnArgs& args, int64_t row, Tap* taps) {
  constexpr int kUsualDepth = 32;
  const Tap* end = list_taps(args, row, taps);
  const int64_t depth = args.depth();
  const T* value = args.value.as<T>();
  T* output = args.output.as<T>() + row * depth;
  int64_t d = 0;
  for (; d + kUsualDepth <= depth; d += kUsualDepth) {
    sum_taps<kUsualDepth / kLanes>(value + d, taps, end, output + d);
  }
  for (; d + kLanes <= depth; d += kLanes) sum_taps<1>(value + d, taps, end, output + d);
  if (d == depth) return;
  F32 sum = {};
  for (; taps < end; ++taps) {
    sum = simd::fma(simd::load_first(value + taps->offset + d, depth - d),
                    simd::splat(taps->weight), sum);
  }
  simd::store_first(output + d, sum, depth - d);
}

// One head of one image, as floats. A pixel's values lie beside their gradients, so that a corner
// reads one run of memory.
class Head {
 public:
  static int64_t floats(const DeformAttnArgs& args) {
    return round_up((2 * args.pixels() + 1) * round_up(args.depth(), kLanes), 16);
  }

  Head(const DeformAttnArgs& args, float* memory)
      : args_(args), width_(round_up(args.depth(), kLanes)), gradient_(memory) {}

  void backward(int64_t image, int64_t head) const {
    const int64_t first = (image * args_.pixels() * args_.heads() + head) * args_.depth();
    visit_float(args_.value.dtype,
                [&](auto zero) { load_pixels(args_.value.as<decltype(zero)>() + first); });
    for (int64_t query = 0; query < args_.queries(); ++query) {
      std::fill_n(gradient_, width_, 0.0F);
      FloatRows(args_.output)
          .load(image * args_.queries() + query, head * args_.depth(), args_.depth(), gradient_);
      spread((image * args_.queries() + query) * args_.heads() + head);
    }
    visit_float(args_.value.dtype,
                [&](auto zero) { store_gradients(args_.grad_value.as<decltype(zero)>() + first); });
  }

 private:
  // A head has a line or two in each pixel, and no hardware prefetcher follows that across pages.
  static constexpr int kPixelsAhead = 16;

  float* pixel(int64_t index) const { return gradient_ + (2 * index + 1) * width_; }

  template <class T>
  void load_pixels(const T* source) const {
    const int64_t depth = args_.depth();
    const int64_t step = args_.heads() * depth;
    for (int64_t at = 0; at < args_.pixels(); ++at, source += step) {
      prefetch(source, kPixelsAhead * step * sizeof(T), depth * sizeof(T));
      float* values = pixel(at);
      for (int64_t d = 0; d < depth; d += kLanes) {
        simd::store(values + d, d + kLanes <= depth ? simd::load(source + d)
                                                    : simd::load_first(source + d, depth - d));
        simd::store(values + width_ + d, F32{});
      }
    }
  }

  template <class T>
  void store_gradients(T* target) const {
    const int64_t depth = args_.depth();
    const int64_t step = args_.heads() * depth;
    for (int64_t at = 0; at < args_.pixels(); ++at, target += step) {
      prefetch(target, kPixelsAhead * step * sizeof(T), depth * sizeof(T));
      const float* sums = pixel(at) + width_;
      int64_t d = 0;
      for (; d + kLanes <= depth; d += kLanes) simd::store(target + d, simd::load(sums + d));
      if (d < depth) simd::store_first(target + d, simd::load(sums + d), depth - d);
    }
  }

  void spread(int64_t row) const {
    const float* gradients = gradient_;
    const int64_t width = width_;
    args_.for_each_point<float>(row, [&](int64_t point, int64_t first_pixel, const auto& at) {
      const auto weight = element<float>(args_.weights, point);
      F32 sample = {};
      F32 slope_y = {};
      F32 slope_x = {};
      at.for_each_corner([&](const Corner<float>& corner) {
        float* values = pixel(first_pixel + corner.pixel);
        float* sums = values + width;
        const F32 share = simd::splat(weight * corner.weight);
        F32 product = {};
        for (int64_t d = 0; d < width; d += kLanes) {
          const F32 gradient = simd::load(gradients + d);
          product = simd::fma(gradient, simd::load(values + d), product);
          simd::store(sums + d, simd::fma(gradient, share, simd::load(sums + d)));
        }
        sample = simd::fma(product, simd::splat(corner.weight), sample);
        slope_y = simd::fma(product, simd::splat(corner.slope_y), slope_y);
        slope_x = simd::fma(product, simd::splat(corner.slope_x), slope_x);
      });
      args_.set_point_gradients(point, at, simd::reduce_sum(sample), simd::reduce_sum(slope_y),
                                simd::reduce_sum(slope_x));
    });
  }

  const DeformAttnArgs& args_;
  int64_t width_;
  float* gradient_;  // Of one row of the output. The pixels follow it.
};

}  // namespace

Status ms_deform_attn(const DeformAttnArgs& args, Context& context) {
  if (args.value.dtype == DType::kFloat64) return ms_deform_attn_reference(args, context);
  constexpr int64_t kRowsPerTask = 256;
  const int64_t most_taps = round_up(4 * args.weights.size(3) * args.weights.size(4), 8);
  Tap* taps = nullptr;
  OPKILN_TRY(context.scratch(taps, most_taps * context.threads()));
  const auto run = visit_float(args.value.dtype, [](auto zero) { return &attend<decltype(zero)>; });
  context.parallel_for(ceil_div(args.rows(), kRowsPerTask), [&](int64_t task, int worker) {
    const int64_t end = std::min((task + 1) * kRowsPerTask, args.rows());
    for (int64_t row = task * kRowsPerTask; row < end; ++row) {
      run(args, row, taps + worker * most_taps);
    }
  });
  return Status::success();
}

// A task owns one head of one image, so each pixel's gradient is summed in the queries' order.
Status ms_deform_attn_backward(const DeformAttnArgs& args, Context& context) {
  if (args.value.dtype == DType::kFloat64) return ms_deform_attn_backward_reference(args, context);
  const int64_t tasks = args.value.size(0) * args.heads();
  float* memory = nullptr;
  OPKILN_TRY(
      context.scratch(memory, Head::floats(args) * std::min<int64_t>(context.threads(), tasks)));
  cpu::FreshPages(args.grad_value).map_all(context);
  context.parallel_for(tasks, [&](int64_t task, int worker) {
    Head(args, memory + worker * Head::floats(args))
        .backward(task / args.heads(), task % args.heads());
  });
  return Status::success();
}

}  // namespace opkiln::ops::OPKILN_SIMD
