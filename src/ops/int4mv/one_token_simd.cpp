// One token doesn't repay a transposition, so here the lanes run along a row. Four lanes hold 32
// codes, which share a scale: a segment.
#include "ops/int4mv/one_token.h"

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <utility>

#include "backends/cpu/blocking.h"
#include "backends/cpu/float_rows.h"
#include "backends/cpu/transpose.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using namespace cpu::OPKILN_SIMD;
using simd::F32;

constexpr int kSegmentColumns = 32;
constexpr int kSegments = kLanes / 4;
constexpr int64_t kVectorColumns = kSegments * kSegmentColumns;
// Each group's scales lie in another page, so those of many rows are fetched in one visit.
constexpr int kBlockRows = 64;
constexpr int kGroupsAhead = 8;
constexpr int kParts = 4;

using Bytes = uint8_t __attribute__((vector_size(sizeof(U32))));

// Within each segment, the low or high eight bytes of `low`, each under a byte of `high`.
template <int Half, int... At>
OPKILN_ALWAYS_INLINE U32 zip(Bytes low, Bytes high, std::integer_sequence<int, At...> /*places*/) {
  return bit_cast<U32>(__builtin_shufflevector(
      low, high, (At % 2 * sizeof(Bytes) + At / 16 * 16 + Half * 8 + At % 16 / 2)...));
}

// A quarter of the codes, with no conversion: each 16 bits are 8 + code / 2 in bfloat16. A lane,
// read as a float, is its upper one plus a known multiple of the lower.
OPKILN_ALWAYS_INLINE U32 code_pairs(U32 words, int part) {
  const auto codes = bit_cast<Bytes>((part / 2 == 0 ? words << 3 : words >> 1) & 0x78787878U);
  constexpr auto kPlaces = std::make_integer_sequence<int, sizeof(Bytes)>{};
  return part % 2 == 0 ? zip<0>(codes, Bytes{} + 0x41, kPlaces)
                       : zip<1>(codes, Bytes{} + 0x41, kPlaces);
}

// The activations that meet one vector of a row.
struct Span {
  F32 for_lanes[kParts];
  F32 for_lower_halves[kParts];
  F32 start;  // Takes away the constants in code_pairs, and the zero point.
  float sums[kSegments];
  int64_t groups[kSegments];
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
    span.groups[segment] = (first + segment * kSegmentColumns) / args.group_size;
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

// Writes scales[four rows][span][segment][row], and starts each sum at what the zeros add.
template <class T>
void read_groups(const T* pairs, int64_t rows, const Span* spans, int64_t count, F32* scales,
                 float* sums) {
  F32 totals[kBlockRows / kLanes] = {};
  for (int64_t index = 0; index < count; ++index) {
    for (int segment = 0; segment < kSegments; ++segment) {
      const T* group = pairs + spans[index].groups[segment] * rows * 2;
      prefetch(group, kGroupsAhead * rows * 2 * sizeof(T), kBlockRows * 2 * sizeof(T));
      const F32 total = simd::splat(spans[index].sums[segment]);
      OPKILN_UNROLL
      for (int row = 0; row < kBlockRows; row += kLanes) {
        const auto [scale, zero] = load_pairs(group + 2 * row);
        totals[row / kLanes] = simd::fma(zero, total, totals[row / kLanes]);
        OPKILN_UNROLL
        for (int four = 0; four < kSegments; ++four) {
          std::memcpy(
              reinterpret_cast<float*>(scales + (row / 4 + four) * pitch_of(count) + index) +
                  4 * segment,
              reinterpret_cast<const float*>(&scale) + 4 * four, 4 * sizeof(float));
        }
      }
    }
  }
  std::memcpy(sums, totals, sizeof(totals));
}

// The scale of one of four rows, in every lane of its segment.
template <int Row, int... Lane>
OPKILN_ALWAYS_INLINE F32 scale_of(F32 four, std::integer_sequence<int, Lane...> /*lanes*/) {
  return __builtin_shufflevector(four, four, (Lane / 4 * 4 + Row)...);
}

// Multiplies four rows that follow each other. A vector of codes costs 22 operations.
void multiply_rows(const uint8_t* rows, int64_t stride, const Span* spans, int64_t count,
                   const F32* scales, float* sums) {
  F32 totals[4] = {};
  // The next four, in address order.
  uintptr_t upcoming = reinterpret_cast<uintptr_t>(rows) + 4 * stride;
  for (const Span* span = spans; span != spans + count; ++span, ++scales) {
    prefetch_address(upcoming, 4 * sizeof(U32));
    upcoming += 4 * sizeof(U32);
    const auto add_row = [&](int row, F32 scale) __attribute__((always_inline)) {
      const U32 words = simd::load_as<U32>(rows + row * stride + span->first_byte);
      F32 dot = span->start;
      OPKILN_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const U32 pairs = code_pairs(words, part);
        dot = simd::fma(bit_cast<F32>(pairs), span->for_lanes[part], dot);
        dot = simd::fma(bit_cast<F32>(pairs << 16), span->for_lower_halves[part], dot);
      }
      totals[row] = simd::fma(dot, scale, totals[row]);
    };
    add_row(0, scale_of<0>(*scales, Lanes{}));
    add_row(1, scale_of<1>(*scales, Lanes{}));
    add_row(2, scale_of<2>(*scales, Lanes{}));
    add_row(3, scale_of<3>(*scales, Lanes{}));
  }
  OPKILN_UNROLL
  for (int row = 0; row < 4; ++row) sums[row] += simd::reduce_sum(totals[row]);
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
  OPKILN_TRY(context.scratch(workspaces, kBlockRows / 4 * pitch_of(count) * context.threads()));
  for (int64_t index = 0; index < count; ++index) prepare_span(args, index, spans[index]);

  const int64_t blocks = ceil_div(rows, kBlockRows);
  const int64_t run = cpu::items_per_task(blocks, kBlockRows * stride, context.threads());
  context.parallel_for(ceil_div(blocks, run), [&](int64_t task, int worker) {
    F32* scales = workspaces + worker * (kBlockRows / 4) * pitch_of(count);
    for (int64_t block = task * run; block < std::min((task + 1) * run, blocks); ++block) {
      // The last block steps back too.
      const int64_t own = block * kBlockRows;
      const int64_t first = std::min(own, rows - kBlockRows);
      alignas(64) float sums[kBlockRows];
      visit_float(args.scales_and_zeros.dtype, [&](auto zero) {
        read_groups(args.scales_and_zeros.as<decltype(zero)>() + 2 * first, rows, spans, count,
                    scales, sums);
      });
      for (int row = 0; row < kBlockRows; row += 4) {
        multiply_rows(args.b.as<uint8_t>() + (first + row) * stride, stride, spans, count,
                      scales + row / 4 * pitch_of(count), sums + row);
      }
      FloatRows(args.c).store(0, own, kBlockRows, sums + (own - first));
    }
  });
  return Status::success();
}

}  // namespace opkiln::ops::OPKILN_SIMD
