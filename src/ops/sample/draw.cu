// The steps of draw.cpp, with its roundings. One kernel finds the peak of each block of scores, and
// a second picks each row's token. Peaks and masses let most passes skip most blocks.
#include "kernels/cuda/vectors.cuh"
#include "ops/sample/rows.cuh"
#include "ops/sample/uniforms.cuh"

namespace opkiln::ops {
namespace {

using namespace draw;

constexpr int kThreads = 256;
constexpr int kLaneScores = kBlock / kLanes;
constexpr int kBins = 256;

struct Sums {
  int64_t blocks;  // Of a row.
  int64_t spans;
  float* of_blocks = nullptr;  // Peaks, and then masses.
  double* of_spans = nullptr;
};

// kLanes threads share a block, as the lanes of the CPU's vectors do.
__device__ void load_lane(const float* scores, int64_t count, int64_t block,
                          float (&own)[kLaneScores]) {
#pragma unroll
  for (int i = 0; i < kLaneScores; ++i) {
    const int64_t at = block * kBlock + i * kLanes + threadIdx.x % kLanes;
    own[i] = at < count ? scores[at] : -INFINITY;
  }
}

// NaN counts as infinity, since either leaves its row without a token.
__global__ void __launch_bounds__(kThreads) peaks_kernel(const Rows rows, const Sums sums) {
  await_earlier_kernels();
  const int64_t row = blockIdx.x;
  for (int64_t first = blockIdx.y * (kThreads / kLanes); first < sums.blocks;
       first += gridDim.y * (kThreads / kLanes)) {
    const int64_t block = first + threadIdx.x / kLanes;
    float own[kLaneScores];
    load_lane(rows.scores(row), rows.vocabulary, block, own);
    float peak = -INFINITY;
#pragma unroll
    for (const float score : own) peak = fmaxf(peak, isnan(score) ? INFINITY : score);
    peak = warp_max<kLanes>(peak);
    if (threadIdx.x % kLanes == 0 && block < sums.blocks) {
      sums.of_blocks[row * sums.blocks + block] = peak;
    }
  }
}

// Keys have the order of their scores.
__device__ uint32_t key_of(float score) {
  const uint32_t bits = __float_as_uint(score + 0.0F);  // -0 becomes 0.
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}

__device__ float score_of(uint32_t key) {
  return __uint_as_float(key >> 31 != 0 ? key & 0x7fffffffU : ~key);
}

__device__ float power_of_two(float x) {
  constexpr Exp2Series kSeries;
  if (!(x > kLeastExponent)) return 0;
  const float rounded = __fadd_rn(x, kRounder);
  const float rest = __fsub_rn(x, __fsub_rn(rounded, kRounder));
  float series = 0;
#pragma unroll
  for (const float term : kSeries.terms) series = __fadd_rn(__fmul_rn(series, rest), term);
  return __fmul_rn(series, __uint_as_float(__float_as_uint(rounded) << 23));
}

// All of a block's threads make the same calls, and get the same results.
class Row {
 public:
  __device__ Row(const Rows& rows, const Sums& sums, int64_t row)
      : scores_(rows.scores(row)),
        count_(rows.vocabulary),
        blocks_(sums.blocks),
        spans_(sums.spans),
        of_blocks_(sums.of_blocks + row * sums.blocks),
        of_spans_(sums.of_spans + row * sums.spans) {}

  // The first of the highest scores, or -1 if that is not finite.
  __device__ int64_t find_highest() {
    const int64_t block = first_highest(of_blocks_, blocks_);
    highest_ = of_blocks_[block];
    const int64_t first = block * kBlock;
    if (!isfinite(highest_)) return -1;
    return first + first_highest(scores_ + first, min(int64_t{kBlock}, count_ - first));
  }

  // The candidates become all of the k highest scores, and their ties.
  __device__ void keep_top_k(int64_t k, double temperature) {
    scale_ = exponent_scale(temperature);
    if (k > 0 && k < count_) {
      // k blocks have a score that reaches this, so the others hold no candidate.
      const float least = k <= blocks_ ? kth_highest(k,
                                                     [&](const auto& count) {
                                                       for (int64_t at = threadIdx.x; at < blocks_;
                                                            at += kRowThreads)
                                                         count(of_blocks_[at]);
                                                     })
                                       : -INFINITY;
      floor_ = kth_highest(k, [&](const auto& count) {
        for (int64_t block = threadIdx.x / kLanes; block < blocks_; block += kRowThreads / kLanes) {
          if (of_blocks_[block] < least) continue;
          float own[kLaneScores];
          load_lane(scores_, count_, block, own);
          for (const float score : own) {
            if (score >= least) count(score);
          }
        }
      });
    }
    __syncthreads();
    for (int64_t at = threadIdx.x; at < blocks_; at += kRowThreads) {
      of_blocks_[at] = of_blocks_[at] >= floor_ ? INFINITY : 0;
    }
    keep_above(0);
  }

  __device__ void keep_above(float bound) {
    bound_ = bound;
    __syncthreads();
    for (int64_t first = 0; first < blocks_; first += kRowThreads / kLanes) {
      const int64_t block = first + threadIdx.x / kLanes;
      float sum = 0;
      if (block < blocks_ && of_blocks_[block] > bound) {
        float own[kLaneScores];
        load_lane(scores_, count_, block, own);
#pragma unroll
        for (const float score : own) sum += weight_of(score);
      }
      __syncwarp();
      sum += __shfl_xor_sync(kAllLanes, sum, 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      if (block < blocks_ && threadIdx.x % kLanes == 0) of_blocks_[block] = sum;
    }
    __syncthreads();
    for (int64_t span = threadIdx.x; span < spans_; span += kRowThreads) {
      of_spans_[span] = mass_of_span(of_blocks_, span, blocks_);
    }
    __syncthreads();
    mass_ = by_one_thread([&] {
      double sum = 0;
      for (int64_t span = 0; span < spans_; ++span) sum += of_spans_[span];
      return sum;
    });
  }

  __device__ int64_t pick(double uniform) const {
    return by_one_thread([&] {
      double target = __dmul_rn(uniform, mass_);
      const int64_t span = locate(target, 0, spans_, [&](int64_t at) { return of_spans_[at]; });
      const int64_t block = locate(target, span * kSpan, end_of_span(span, blocks_),
                                   [&](int64_t at) { return of_blocks_[at]; });
      return locate(target, block * kBlock, min((block + 1) * kBlock, count_),
                    [&](int64_t at) { return weight(at); });
    });
  }

  __device__ double mass() const { return mass_; }
  __device__ float weight(int64_t token) const { return weight_of(scores_[token]); }

 private:
  // 0 if it is no candidate.
  __device__ float weight_of(float score) const {
    const float weight = power_of_two(__fmul_rn(score - highest_, scale_));
    return score >= floor_ && weight > bound_ ? weight : 0;
  }

  template <class Body>
  __device__ static auto by_one_thread(const Body& body) -> decltype(body()) {
    __shared__ decltype(body()) shared;
    __syncthreads();
    if (threadIdx.x == 0) shared = body();
    __syncthreads();
    return shared;
  }

  __device__ static int64_t first_highest(const float* values, int64_t count) {
    __shared__ uint64_t of_warps[kRowThreads / kWarpSize];
    const auto highest_in_warp = [](uint64_t value) {
      for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
        value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
      }
      return value;
    };
    uint64_t best = 0;
    for (int64_t at = threadIdx.x; at < count; at += kRowThreads) {
      best = max(best, uint64_t{key_of(values[at])} << 32 | ~static_cast<uint32_t>(at));
    }
    best = highest_in_warp(best);
    __syncthreads();
    if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = best;
    __syncthreads();
    return ~static_cast<uint32_t>(highest_in_warp(of_warps[threadIdx.x % kWarpSize]));
  }

  // A radix select among the scores that `visit` passes to its argument, which are at least k.
  template <class Visit>
  __device__ static float kth_highest(int64_t k, const Visit& visit) {
    __shared__ uint32_t bins[kBins];
    __shared__ uint2 found;  // The bin that holds it, and its rank there.
    uint32_t key = 0;
    auto rank = static_cast<uint32_t>(k);
    for (int shift = 24; shift >= 0; shift -= 8) {
      if (threadIdx.x < kBins) bins[threadIdx.x] = 0;
      __syncthreads();
      visit([&](float score) {
        const uint32_t own = key_of(score) >> shift;
        if (own / kBins == key) atomicAdd(bins + own % kBins, 1);
      });
      __syncthreads();
      if (threadIdx.x < kBins && bins[threadIdx.x] > 0) {
        uint32_t above = 0;
#pragma unroll 32
        for (int bin = 0; bin < kBins; ++bin) above += bin > threadIdx.x ? bins[bin] : 0;
        if (above < rank && rank - above <= bins[threadIdx.x]) found = {threadIdx.x, rank - above};
      }
      __syncthreads();
      key = key * kBins + found.x;
      rank = found.y;
    }
    return score_of(key);
  }

  const float* scores_;
  int64_t count_;
  int64_t blocks_;
  int64_t spans_;
  float* of_blocks_;
  double* of_spans_;
  float highest_ = 0;
  float scale_ = 1;
  float floor_ = -INFINITY;
  float bound_ = 0;
  double mass_ = 0;
};

__global__ void __launch_bounds__(kRowThreads)
    pick_kernel(const Rows rows, const Sums sums, int64_t* choices) {
  __shared__ uint32_t ring[BlockUniforms::kRing];
  await_earlier_kernels();
  const Settings settings(rows.settings, blockIdx.x);
  Row row(rows, sums, blockIdx.x);
  const bool is_valid =
      settings.are_valid() && (rows.penalized != nullptr || settings.tokens() == 0);
  int64_t token = is_valid ? row.find_highest() : -1;
  int64_t draws = is_valid ? settings.whole(kDraws) : 0;
  if (token >= 0 && settings[kTemperature] > 0) {
    BlockUniforms uniforms(ring, static_cast<uint32_t>(settings.whole(kSeed)), draws);
    row.keep_top_k(settings.whole(kTopK), settings[kTemperature]);
    const double limit = __dmul_rn(settings[kTopP], row.mass());
    if (settings[kMinP] > 0) row.keep_above(nextafterf(static_cast<float>(settings[kMinP]), 0));
    do {
      token = row.pick(uniforms.next());
      if (row.mass() <= limit) break;
      row.keep_above(row.weight(token));
    } while (row.mass() >= limit);
    draws = uniforms.drawn();
  }
  if (threadIdx.x < 2) choices[2 * int64_t{blockIdx.x} + threadIdx.x] = threadIdx.x ? draws : token;
}

Status sample_rows_cuda(const SampleRowsArgs& args, Context& context) {
  Rows rows{args.logits.as<float>(), args.settings.as<double>(), args.logits.size(0),
            args.logits.size(1)};
  if (rows.count == 0) return Status::success();
  OPKILN_REQUIRE(rows.vocabulary > 0 && rows.vocabulary <= INT32_MAX && rows.count <= INT32_MAX,
                 "logits must have from 1 to 2^31 - 1 values");
  Queue queue{context};
  OPKILN_TRY(current_features(queue.features));
  if (args.tokens) OPKILN_TRY(penalize_rows(queue, *args.tokens, rows));
  const int64_t blocks = ceil_div(rows.vocabulary, kBlock);
  Sums sums{blocks, ceil_div(blocks, kSpan)};
  OPKILN_TRY(context.scratch(sums.of_blocks, rows.count * sums.blocks));
  OPKILN_TRY(context.scratch(sums.of_spans, rows.count * sums.spans));
  const auto count = static_cast<unsigned>(rows.count);
  const unsigned parts = std::min(blocks_for(blocks, kThreads / kLanes), 1024U);
  OPKILN_TRY(queue.launch({dim3(count, parts), kThreads}, peaks_kernel, rows, sums));
  return queue.launch({count, kRowThreads}, pick_kernel, rows, sums, args.choices.as<int64_t>());
}

__global__ void __launch_bounds__(kThreads)
    fill_tokens_kernel(int64_t* tokens, int64_t count, const int64_t* choices, int64_t rows) {
  for (int64_t at = threadIdx.x; at < count; at += kThreads) {
    tokens[at] = filled_in(tokens[at], choices, rows);
  }
}

Status fill_tokens_cuda(const FillTokensArgs& args, Context& context) {
  return launch(context, {1, kThreads}, fill_tokens_kernel, args.tokens.as<int64_t>(),
                args.tokens.size(0), args.choices.as<int64_t>(), args.choices.size(0));
}

}  // namespace

OPKILN_KERNELS(_sample_rows, SampleRowsArgs) { op.kernel(Device::kCuda, sample_rows_cuda); }

OPKILN_KERNELS(_fill_tokens, FillTokensArgs) { op.kernel(Device::kCuda, fill_tokens_cuda); }

}  // namespace opkiln::ops
