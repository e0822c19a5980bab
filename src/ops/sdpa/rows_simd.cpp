#include "ops/sdpa/rows.h"

#include <algorithm>

#include "kernels/cpu/blocking.h"
#include "kernels/cpu/float_rows.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using cpu::OPKILN_SIMD::prefetch;
using simd::F32;
using simd::kLanes;

// A key whose mask is this far below another's has a weight of exactly zero, and is not read.
constexpr float kHiddenBelow = 1e30F;
constexpr int kRowsAhead = 12;
constexpr int kValueVectors = 8;

template <class From, class To>
void convert(const From* source, int64_t count, To* target) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) simd::store(target + at, simd::load(source + at));
  for (; at < count; ++at) target[at] = To(static_cast<float>(source[at]));
}

// `values` is padded with -infinity.
float greatest(const float* values, int64_t count) {
  F32 most = simd::splat(-INFINITY);
  for (int64_t at = 0; at < count; at += kLanes) most = simd::max(simd::load(values + at), most);
  return simd::reduce_max(most);
}

// `query` is padded with zeros.
template <class T>
float dot(const float* query, const T* key, int64_t size) {
  F32 sums = {};
  int64_t d = 0;
  for (; d + kLanes <= size; d += kLanes) {
    sums = simd::fma(simd::load(query + d), simd::load(key + d), sums);
  }
  if (d < size) sums = simd::fma(simd::load(query + d), simd::load_first(key + d, size - d), sums);
  return simd::reduce_sum(sums);
}

// Vectors of features of the values' weighted sum, each read by load(pointer).
template <int Vectors, class T, class Load>
void mix(const float* weights, int64_t keys, const T* values, int64_t pitch, const Load& load,
         float* result) {
  F32 sums[Vectors] = {};
  for (int64_t at = 0; at < keys; ++at) {
    if (weights[at] == 0) continue;
    const T* value = values + at * pitch;
    prefetch(value, kRowsAhead * pitch * sizeof(T), Vectors * kLanes * sizeof(T));
    OPKILN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[v] = simd::fma(simd::splat(weights[at]), load(value + v * kLanes), sums[v]);
    }
  }
  for (int v = 0; v < Vectors; ++v) simd::store(result + v * kLanes, sums[v]);
}

// `features` has room for a query or a value, and `scores` for the keys, in whole vectors.
template <class T>
void attend(const SdpaArgs& args, const Head& head, int64_t row, float* features, float* scores) {
  const int64_t keys = args.keys_for(row);
  const int64_t size = args.head_size;
  std::fill(features + size, features + round_up(size, kLanes), 0.0F);
  convert(args.query.as<T>() + head.query[row], size, features);
  std::fill(scores + keys, scores + round_up(keys, kLanes), -INFINITY);
  if (args.mask) {
    read_floats(*args.mask, head.mask[row], keys, scores);
  } else {
    std::fill_n(scores, keys, 0.0F);
  }

  const float hidden = greatest(scores, keys) - kHiddenBelow;
  const auto scale = static_cast<float>(args.scale);
  for (int64_t at = 0; at < keys; ++at) {
    if (scores[at] < hidden) continue;
    const T* key = args.key.as<T>() + head.key[at];
    prefetch(key, kRowsAhead * head.key.pitch * sizeof(T), size * sizeof(T));
    scores[at] += dot(features, key, size) * scale;
  }
  const F32 shift = shift_for(simd::splat(greatest(scores, keys)));
  F32 totals = {};
  for (int64_t at = 0; at < keys; at += kLanes) {
    const F32 weights = softmax_weight(simd::load(scores + at), shift);
    simd::store(scores + at, weights);
    totals += weights;
  }

  const auto whole = [](const T* at) { return simd::load(at); };
  for (int64_t d = 0; keys > 0 && d < args.value_size;) {
    const int64_t left = args.value_size - d;
    const T* values = args.value.as<T>() + head.value.first + d;
    if (left >= kValueVectors * kLanes) {
      mix<kValueVectors>(scores, keys, values, head.value.pitch, whole, features + d);
      d += kValueVectors * kLanes;
    } else if (left >= 2 * kLanes) {
      mix<2>(scores, keys, values, head.value.pitch, whole, features + d);
      d += 2 * kLanes;
    } else {
      const int64_t count = std::min<int64_t>(left, kLanes);
      const auto part = [count](const T* at) { return simd::load_first(at, count); };
      mix<1>(scores, keys, values, head.value.pitch, part, features + d);
      d += kLanes;
    }
  }
  const float total = simd::reduce_sum(totals);
  T* y = args.y.as<T>() + head.y[row];
  for (int64_t d = 0; d < args.value_size; ++d) {
    y[d] = T(total == 0 ? args.masked_result() : features[d] / total);
  }
}

}  // namespace

void read_floats(const TensorView& tensor, int64_t at, int64_t count, float* values) {
  if (tensor.dtype != DType::kBool) {
    visit_float(tensor.dtype,
                [&](auto zero) { convert(tensor.as<decltype(zero)>() + at, count, values); });
    return;
  }
  int64_t done = 0;
  for (; done + kLanes <= count; done += kLanes) {
    const simd::I32 seen = simd::widen(tensor.as<uint8_t>() + at + done);
    simd::store(values + done, seen != 0 ? F32{} : simd::splat(-INFINITY));
  }
  for (; done < count; ++done) values[done] = mask_bias(tensor, at + done);
}

void write_floats(const TensorView& tensor, int64_t at, int64_t count, const float* values) {
  visit_float(tensor.dtype,
              [&](auto zero) { convert(values, count, tensor.as<decltype(zero)>() + at); });
}

Status sdpa_by_rows(const SdpaArgs& args, Context& context) {
  const int64_t features = round_up(std::max(args.head_size, args.value_size), kLanes);
  const int64_t pitch = cpu::worker_pitch<float>(features + round_up(args.keys(), kLanes));
  float* workspaces = nullptr;
  OPKILN_TRY(context.scratch(workspaces, pitch * context.threads()));
  const auto kernel = visit_float(args.y.dtype, [](auto zero) { return &attend<decltype(zero)>; });
  context.parallel_for(args.batches() * args.heads, [&](int64_t index, int worker) {
    float* workspace = workspaces + worker * pitch;
    const Head head(args, index);
    for (int64_t row = 0; row < args.queries(); ++row) {
      kernel(args, head, row, workspace, workspace + features);
    }
  });
  return Status::success();
}

}  // namespace opkiln::ops::OPKILN_SIMD
