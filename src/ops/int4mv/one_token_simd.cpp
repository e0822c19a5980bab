// One token doesn't repay a transposition, so here the lanes run along a row. Four lanes hold 32
// codes, which share a scale: a segment.
#include "ops/int4mv/one_token.h"

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels/cpu/blocking.h"
#include "kernels/cpu/float_rows.h"
#include "kernels/cpu/in_order.h"
#include "kernels/cpu/page_interleave.h"
#include "kernels/cpu/transpose.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using namespace cpu::OPKILN_SIMD;
using simd::F32;

constexpr int kSegmentColumns = 32;
constexpr int kSegments = kLanes / 4;
constexpr int64_t kVectorColumns = kSegments * kSegmentColumns;
// Each group's scales lie in another page, so those of many rows are fetched in one visit.
constexpr int kBlockRows = 64;
constexpr int kGroupsAhead = 4;
constexpr int kParts = 4;

using Bytes = uint8_t __attribute__((vector_size(sizeof(U32))));

// Within each segment, the low or high eight bytes of `low`, each under a byte of `high`.
template <int Half, int... At>
OPKILN_ALWAYS_INLINE U32 zip(Bytes low, Bytes high, std::integer_sequence<int, At...> /*indices*/) {
  return bit_cast<U32>(__builtin_shufflevector(
      low, high, (At % 2 * sizeof(Bytes) + At / 16 * 16 + Half * 8 + At % 16 / 2)...));
}

// The low or high nibbles, where code_pairs() wants them.
OPKILN_ALWAYS_INLINE U32 nibbles_of(U32 words, int high) {
  return (high == 0 ? words << 3 : words >> 1) & 0x78787878U;
}

// A quarter of the codes, with no conversion: each 16 bits are 8 + code / 2 in bfloat16. A lane,
// read as a float, is its upper one plus a known multiple of the lower.
OPKILN_ALWAYS_INLINE U32 code_pairs(U32 nibbles, int half) {
  const auto codes = bit_cast<Bytes>(nibbles);
  constexpr auto kPlaces = std::make_integer_sequence<int, sizeof(Bytes)>{};
  return half == 0 ? zip<0>(codes, Bytes{} + 0x41, kPlaces)
                   : zip<1>(codes, Bytes{} + 0x41, kPlaces);
}

// The activations that meet one vector of a row.
struct Span {
  F32 for_lanes[kParts];
  F32 for_lower_halves[kParts];
  F32 start;  // Takes away the constants in code_pairs, and the zero point.
  float sums[kSegments];
  // In scales_and_zeros: each segment's group, and the one to prefetch while that is read.
  int64_t pairs[kSegments];
  int64_t later_pairs[kSegments];
  int64_t first_byte;
};

// The last span steps back to end with the row, and has zeros where it overlaps.
void prepare_span(const Int4mvArgs& args, int64_t index, Span& span) {
  const FloatRows x(args.a);
  const int64_t own = index * kVectorColumns;
  const int64_t first = std::min(own, x.columns - kVectorColumns);
  float values[kVectorColumns] = {};
  x.load(0, own, first + kVectorColumns - own, values + (own - first));
  span.first_byte = first / 2;
  // Each lane needs four columns that follow each other, from each half of its segment.
  F32 sums = {};
  F32 start = {};
  for (int half = 0; half < 2; ++half) {
    U32 fours[4];
    for (int lane = 0; lane < kLanes; ++lane) {
      std::memcpy(reinterpret_cast<float*>(fours + lane % 4) + lane / 4 * 4,
                  values + lane / 4 * kSegmentColumns + half * 16 + lane % 4 * 4,
                  4 * sizeof(float));
    }
    transpose_fours(fours);
    for (int nibble = 0; nibble < 2; ++nibble) {
      const auto lower = bit_cast<F32>(fours[nibble]);
      const auto upper = bit_cast<F32>(fours[2 + nibble]);
      const F32 rest = lower - upper * 0x1p-16F;
      span.for_lanes[2 * nibble + half] = 2 * upper;
      span.for_lower_halves[2 * nibble + half] = 2 * rest;
      start -= (16 + 0x4100p-19F) * upper + 16 * rest;
      sums += lower + upper;
    }
  }
  span.start = start - 8 * sums;
  for (int segment = 0; segment < kSegments; ++segment) {
    const int lane = 4 * segment;
    span.sums[segment] = sums[lane] + sums[lane + 1] + sums[lane + 2] + sums[lane + 3];
    const int64_t groups = args.scales_and_zeros.size(0);
    const int64_t pitch = 2 * args.b.size(0);
    const int64_t group = (first + segment * kSegmentColumns) / args.group_size;
    const int64_t later = group + kGroupsAhead;
    span.pairs[segment] = group * pitch;
    // After the last group comes the first of the next block.
    span.later_pairs[segment] =
        later < groups ? later * pitch : (later - groups) * pitch + 2 * kBlockRows;
  }
}

// The scales and zeros of kLanes rows.
template <class T>
OPKILN_ALWAYS_INLINE std::pair<F32, F32> load_pairs(const T* pairs) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const auto words = simd::load_as<U32>(pairs);
    return {bit_cast<F32>(words << 16), bit_cast<F32>(words & 0xffff0000U)};
  }
  const F32 first = simd::load(pairs);
  const F32 second = simd::load(pairs + kLanes);
  return {every_other<0>(first, second, Lanes{}), every_other<1>(first, second, Lanes{})};
}

// The vectors from four rows' scales to the next four's. The extra line spreads them over the
// cache.
int64_t pitch_of(int64_t spans) { return spans + 64 / int64_t{sizeof(F32)}; }

// What a block's rows need of their groups.
struct Staged {
  F32* scales;  // [four rows][span][segment][row]
  float* sums;  // They start at what the zeros add.
};

// Stages a block one segment at a time, so that the block before it can hide the waits for memory.
template <class T>
class Stager {
 public:
  Stager(const Int4mvArgs& args, const Span* spans, int64_t count, int64_t first_row, Staged target)
      : pairs_(args.scales_and_zeros.as<T>() + 2 * first_row),
        spans_(spans),
        count_(count),
        target_(target) {
    std::fill_n(target.sums, kBlockRows, 0.0F);
  }

  void skip() { done_ = count_ * kSegments; }
  void finish() {
    while (done_ < count_ * kSegments) step();
  }

  OPKILN_ALWAYS_INLINE void step() {
    if (done_ == count_ * kSegments) return;
    const uint64_t index = static_cast<uint64_t>(done_) / kSegments;
    const uint64_t segment = static_cast<uint64_t>(done_++) % kSegments;
    const T* pairs = pairs_ + spans_[index].pairs[segment];
    prefetch(pairs_, spans_[index].later_pairs[segment] * sizeof(T), kBlockRows * 2 * sizeof(T));
    const F32 total = simd::splat(spans_[index].sums[segment]);
    float* scales = reinterpret_cast<float*>(target_.scales + index) + 4 * segment;
    float* const sums = target_.sums;
    const int64_t pitch = pitch_of(count_) * kLanes;
    OPKILN_UNROLL
    for (int row = 0; row < kBlockRows; row += kLanes) {
      const auto [scale, zero] = load_pairs(pairs + 2 * row);
      simd::store(sums + row, simd::fma(zero, total, simd::load(sums + row)));
      OPKILN_UNROLL
      for (int four = 0; four < kSegments; ++four, scales += pitch) {
        std::memcpy(scales, reinterpret_cast<const float*>(&scale) + 4 * four, 4 * sizeof(float));
      }
    }
  }

 private:
  const T* pairs_;
  const Span* spans_;
  int64_t count_;
  Staged target_;
  int64_t done_ = 0;
};

// The scale of one of four rows, in every lane of its segment.
template <int Row, int... Lane>
OPKILN_ALWAYS_INLINE F32 scale_of(F32 four, std::integer_sequence<int, Lane...> /*lanes*/) {
  return __builtin_shufflevector(four, four, (Lane / 4 * 4 + Row)...);
}

// Adds one span of four rows. A vector of codes costs 22 operations. Rows are interleaved, since
// one row's chain of multiply-adds would fill the scheduler while it waits.
OPKILN_ALWAYS_INLINE void add_span(const uint8_t* rows, int64_t stride, const Span& span,
                                   const F32& scales, F32 (&totals)[4]) {
  F32 dots[4] = {span.start, span.start, span.start, span.start};
  U32 codes[4];
  OPKILN_UNROLL
  for (int part = 0; part < kParts; ++part) {
    OPKILN_UNROLL
    for (int row = 0; row < 4; ++row) {
      if (part % 2 != 0) break;
      codes[row] = nibbles_of(simd::load_as<U32>(rows + row * stride + span.first_byte), part / 2);
    }
    OPKILN_UNROLL
    for (int row = 0; row < 4; ++row) {
      const U32 pairs = code_pairs(codes[row], part % 2);
      dots[row] = fma_in_order(bit_cast<F32>(pairs), span.for_lanes[part], dots[row]);
      dots[row] = fma_in_order(bit_cast<F32>(pairs << 16), span.for_lower_halves[part], dots[row]);
    }
  }
  totals[0] = simd::fma(dots[0], scale_of<0>(scales, Lanes{}), totals[0]);
  totals[1] = simd::fma(dots[1], scale_of<1>(scales, Lanes{}), totals[1]);
  totals[2] = simd::fma(dots[2], scale_of<2>(scales, Lanes{}), totals[2]);
  totals[3] = simd::fma(dots[3], scale_of<3>(scales, Lanes{}), totals[3]);
}

template <class T>
void multiply_block(const uint8_t* rows, int64_t stride, const Span* spans, int64_t count,
                    Staged staged, Stager<T>& next) {
  constexpr int kSpansPerStep = kBlockRows / 4 / kSegments;
  const PageInterleave<kSegments> pages(true);
  int wait = kSpansPerStep;
  for (int first = 0; first < kBlockRows; first += 4, rows += 4 * stride) {
    F32 totals[4] = {};
    const F32* scales = staged.scales + first / 4 * pitch_of(count);
    // The next four rows, as one run.
    uintptr_t upcoming = reinterpret_cast<uintptr_t>(rows) + 4 * stride;
    for (const Span* span = spans; span != spans + count; ++span, ++scales) {
      OPKILN_UNROLL
      for (int line = 0; line < kSegments; ++line) {
        prefetch_address(pages.line(upcoming, line), 1);
      }
      upcoming += 4 * sizeof(U32);
      add_span(rows, stride, *span, *scales, totals);
      if (--wait != 0) continue;
      wait = kSpansPerStep;
      next.step();
    }
    OPKILN_UNROLL
    for (int row = 0; row < 4; ++row) staged.sums[first + row] += simd::reduce_sum(totals[row]);
  }
}

// `workspace` has room for the scales of two blocks.
template <class T>
void multiply_blocks(const Int4mvArgs& args, const Span* spans, int64_t count, int64_t begin,
                     int64_t end, F32* workspace) {
  const int64_t stride = args.b.size(1);
  alignas(64) float sums[2][kBlockRows];
  const auto staged = [&](int64_t block) {
    return Staged{workspace + block % 2 * (kBlockRows / 4) * pitch_of(count), sums[block % 2]};
  };
  // The last block steps back too.
  const auto first_row = [&](int64_t block) {
    return std::min(block * kBlockRows, args.b.size(0) - kBlockRows);
  };
  Stager<T>(args, spans, count, first_row(begin), staged(begin)).finish();
  for (int64_t block = begin; block < end; ++block) {
    Stager<T> next(args, spans, count, first_row(block + 1), staged(block + 1));
    if (block + 1 == end) next.skip();
    multiply_block(args.b.as<uint8_t>() + first_row(block) * stride, stride, spans, count,
                   staged(block), next);
    next.finish();
    const int64_t own = block * kBlockRows;
    FloatRows(args.c).store(0, own, kBlockRows, staged(block).sums + (own - first_row(block)));
  }
}

}  // namespace

bool suits_one_token(const Int4mvArgs& args) {
  const int64_t columns = args.a.size(-1);
  return args.a.rows() == 1 && args.b.size(0) >= kBlockRows && columns >= kVectorColumns &&
         columns % kSegmentColumns == 0 && args.group_size % kSegmentColumns == 0;
}

Status multiply_one_token(const Int4mvArgs& args, Context& context) {
  const int64_t rows = args.b.size(0);
  const int64_t stride = args.b.size(1);
  const int64_t count = ceil_div(args.a.size(-1), kVectorColumns);
  Span* spans = nullptr;
  F32* workspaces = nullptr;
  OPKILN_TRY(context.scratch(spans, count));
  const int64_t workspace = cpu::worker_pitch<F32>(2 * kBlockRows / 4 * pitch_of(count));
  OPKILN_TRY(context.scratch(workspaces, workspace * context.threads()));
  for (int64_t index = 0; index < count; ++index) prepare_span(args, index, spans[index]);

  const auto multiply = visit_float(args.scales_and_zeros.dtype,
                                    [](auto zero) { return &multiply_blocks<decltype(zero)>; });
  const cpu::ShrinkingTasks tasks(ceil_div(rows, kBlockRows), kBlockRows * stride,
                                  context.threads());
  context.parallel_for(tasks.count(), [&](int64_t task, int worker) {
    const auto [begin, end] = tasks.range(task);
    multiply(args, spans, count, begin, end, workspaces + worker * workspace);
  });
  return Status::success();
}

}  // namespace opkiln::ops::OPKILN_SIMD
