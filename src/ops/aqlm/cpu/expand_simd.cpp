#include "ops/aqlm/cpu/expand.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/cpu/float_rows.h"
#include "ops/aqlm/cpu/parts.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

constexpr int kAny = 0;

// Calls use(columns after `first`, their unscaled values).
// Books and Group are the weight's, or kAny. With both known, an entry costs about five
// instructions, so many of them wait on the cache at once: that is what bounds 16-bit codebooks.
// Unless `ahead` is 0, it also prefetches the entries of the groups that lie so far on.
template <class Code, class Value, int Books, int Group, class Use>
OPKILN_ALWAYS_INLINE void for_each_part(const AqlmWeight& weight, int row, int first, int count,
                                        int64_t ahead, const Use& use) {
  const int books = Books == kAny ? weight.books : Books;
  const int group = Group == kAny ? weight.in_group : Group;
  const int64_t entry_stride = Group == kAny ? weight.out_group * group : Group;
  const int64_t book_stride = weight.entries * entry_stride;
  const int64_t mask = weight.entries - 1;
  const auto* codes =
      static_cast<const Code*>(weight.codes) + weight.first_code(row, first / group);
  const auto* table = static_cast<const Value*>(weight.codebooks) + weight.first_value(0, 0, row);

  int offset = Group == 8 ? 0 : first % group;
#pragma GCC unroll 4
  for (int done = 0; done < count; done += 8) {
    if (ahead != 0) {
      for (int book = 0; book < books; ++book) {
        const int64_t entry = codes[ahead * books + book] & mask;
        __builtin_prefetch(table + offset + book * book_stride + entry * entry_stride);
      }
    }
    OPKILN_UNROLL
    for (int lane = 0; lane < 8; lane += kPartLanes) {
      const Value* start = table + offset + lane;
      Part sum = load_part(start + (codes[0] & mask) * entry_stride);
      for (int book = 1; book < books; ++book) {
        sum += load_part(start + book * book_stride + (codes[book] & mask) * entry_stride);
      }
      use(done + lane, sum);
    }
    offset += 8;
    if (offset == group) {
      offset = 0;
      codes += books;
    }
  }
}

template <class Code, class Value, int Books, int Group>
void expand_parts(const AqlmWeight& weight, int row, int first, int count, float* values) {
  const float scale = weight.scale(row);
  for_each_part<Code, Value, Books, Group>(weight, row, first, count, 0, [&](int at, Part part) {
    part *= scale;
    std::memcpy(values + at, &part, sizeof(part));
  });
}

template <class Code, class Value, int Books, int Group>
float dot_parts(const AqlmWeight& weight, int row, const float* x) {
  // Two accumulators alternate, so that an add need not wait for the last one.
  Part next = {};
  Part last = {};
  // A Xeon's L3 is so far away that it takes this many entries to cover the wait.
  constexpr int kGroupsAhead = 96;
  const int64_t groups_after = int64_t{weight.rows - 1 - row} * weight.groups;
  const bool looks_ahead = sizeof(Code) == 2 && Group != kAny && groups_after >= kGroupsAhead;
  if (looks_ahead) {
    const int64_t bytes = int64_t{weight.groups} * Books * sizeof(Code);
    cpu::OPKILN_SIMD::prefetch(weight.codes, (row + 2) * bytes, std::min<int64_t>(bytes, 4096));
  }
  for_each_part<Code, Value, Books, Group>(
      weight, row, 0, weight.columns, looks_ahead ? kGroupsAhead : 0,
      [&](int at, Part part) { next = std::exchange(last, next + part * load_part(x + at)); });
  return sum_of(next + last) * weight.scale(row);
}

template <class Code, class Value, int Books, int Group>
constexpr Expander::Loops kPartLoops{expand_parts<Code, Value, Books, Group>,
                                     dot_parts<Code, Value, Books, Group>};

float dot_values(const AqlmWeight& weight, int row, const float* x) {
  double sum = 0;
  for (int k = 0; k < weight.columns; ++k) sum += weight.value(row, k) * x[k];
  return static_cast<float>(sum);
}

void expand_values(const AqlmWeight& weight, int row, int first, int count, float* values) {
  for (int index = 0; index < count; ++index) values[index] = weight.value(row, first + index);
}

template <class Code, class Value>
Expander::Loops choose_loops(const AqlmWeight& weight) {
  const int group = weight.out_group == 1 ? weight.in_group : kAny;
  if (group == 8 && weight.books == 1) return kPartLoops<Code, Value, 1, 8>;
  if (group == 8 && weight.books == 2) return kPartLoops<Code, Value, 2, 8>;
  if (group == 16 && weight.books == 1) return kPartLoops<Code, Value, 1, 16>;
  return kPartLoops<Code, Value, kAny, kAny>;
}

}  // namespace

Expander::Expander(const AqlmWeight& weight) : weight_(weight), loops_{expand_values, dot_values} {
  if (weight.in_group % 8 != 0) return;
  loops_ = visit_float(weight.codebook_dtype, [&](auto zero) {
    using Value = decltype(zero);
    return weight.code_bytes == 1 ? choose_loops<uint8_t, Value>(weight)
                                  : choose_loops<uint16_t, Value>(weight);
  });
}

void Expander::expand(int64_t row, int64_t first, int64_t count, float* values) const {
  const int64_t present =
      row < weight_.rows ? std::clamp<int64_t>(weight_.columns - first, 0, count) : 0;
  if (present > 0) {
    loops_.expand(weight_, static_cast<int>(row), static_cast<int>(first),
                  static_cast<int>(present), values);
  }
  std::fill(values + present, values + count, 0.0F);
}

void Expander::prefetch(int64_t row, int64_t first, int64_t count) const {
  if (row >= weight_.rows || first >= weight_.columns) return;
  const int64_t code =
      weight_.first_code(static_cast<int>(row), static_cast<int>(first) / weight_.in_group);
  const int codes = static_cast<int>(count) / weight_.in_group * weight_.books;
  cpu::OPKILN_SIMD::prefetch(weight_.codes, code * weight_.code_bytes,
                             std::max(codes * weight_.code_bytes, 1));
}

}  // namespace opkiln::ops::OPKILN_SIMD
