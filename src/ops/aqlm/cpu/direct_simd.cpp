// Decode for 1x8 and 2x8 in groups of 8, whose codebooks fit in L1. A whole entry takes one load,
// as a float from a table of products would. So there are no tables, and the codes are read in
// the order in which they lie.
#include "ops/aqlm/cpu/direct.h"

#include <algorithm>
#include <cstring>

#include "kernels/cpu/blocking.h"
#include "kernels/cpu/in_order.h"
#include "ops/aqlm/cpu/byte_codes.h"
#include "ops/aqlm/cpu/parts.h"

namespace opkiln::ops::OPKILN_SIMD {
namespace {

using namespace cpu::OPKILN_SIMD;

constexpr int kGroup = 8;
constexpr int kMostTokens = 4;
constexpr int kStripRows = 16;
constexpr int kWordCodes = sizeof(uint64_t);

struct Operands {
  const float* books;
  const float* x;  // [group][token][kGroup]
  int64_t stride;
};

// Writes sums[token][row] for Rows rows that follow each other. For one token, a code costs three
// instructions.
template <int Books, int Tokens, int Rows>
void multiply_rows(const Operands& operands, const uint8_t* codes, float* sums) {
  // One token adds each book apart, which saves an instruction and shortens the chains.
  constexpr int kChains = std::max(Tokens, 2);
  constexpr int kGroups = kWordCodes / Books;
  const float* const books = operands.books;
  const float* x = operands.x;
  const int64_t stride = operands.stride;
  Part dots[Rows][kChains] = {};
  uint64_t words[Rows];
  OPKILN_UNROLL
  for (int row = 0; row < Rows; ++row) words[row] = simd::load_as<uint64_t>(codes + row * stride);
  uintptr_t upcoming = reinterpret_cast<uintptr_t>(codes) + std::max<int64_t>(Rows * stride, 4096);
  const auto add_words = [&](bool has_next) __attribute__((always_inline)) {
    prefetch_address(upcoming, 1);
    upcoming += Rows * kWordCodes;
    codes += kWordCodes;
    OPKILN_UNROLL
    for (int at = 0; at < kGroups * kGroup; at += kPartLanes) {
      const int group = at / kGroup;
      Part values[Tokens];
      OPKILN_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        values[t] = load_part(x + (group * Tokens + t) * kGroup + at % kGroup);
      }
      OPKILN_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const auto entry = [&](int book) __attribute__((always_inline)) {
          const float* table = books + book * kEntries * kGroup + at % kGroup;
          return load_part(entry_of<kGroup>(table, words[row], group * Books + book));
        };
        if constexpr (Tokens == 1) {
          OPKILN_UNROLL
          for (int book = 0; book < Books; ++book) {
            Part& dot = dots[row][(group * Books + book) % 2];
            dot = fma_in_order(values[0], entry(book), dot);
          }
        } else {
          const Part weights = Books == 1 ? entry(0) : entry(0) + entry(1);
          OPKILN_UNROLL
          for (int t = 0; t < Tokens; ++t)
            dots[row][t] = fma_in_order(values[t], weights, dots[row][t]);
        }
        // Loaded when needed, a word would keep its lookups waiting, and they would fill the
        // scheduler.
        if (has_next && at + kPartLanes == kGroups * kGroup) {
          words[row] = simd::load_as<uint64_t>(codes + row * stride);
        }
      }
    }
    x += kGroups * Tokens * kGroup;
  };
  for (int64_t left = stride; left > kWordCodes; left -= kWordCodes) add_words(true);
  add_words(false);
  OPKILN_UNROLL
  for (int row = 0; row < Rows; ++row) {
    OPKILN_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      sums[t * kStripRows + row] = sum_of(Tokens == 1 ? dots[row][0] + dots[row][1] : dots[row][t]);
    }
  }
}

template <int Books, int Tokens>
void multiply_strip(const Operands& operands, const uint8_t* codes, float* sums) {
  constexpr int kRows = Tokens <= 2 ? 4 : 2;
  for (int row = 0; row < kStripRows; row += kRows) {
    multiply_rows<Books, Tokens, kRows>(operands, codes + row * operands.stride, sums + row);
  }
}

}  // namespace

bool suits_direct(const AqlmWeight& weight, int64_t tokens) {
  return weight.code_bytes == 1 && weight.books <= 2 && weight.in_group == kGroup &&
         weight.out_group == 1 && weight.rows >= kStripRows && weight.groups > 0 &&
         weight.groups * weight.books % kWordCodes == 0 && tokens <= kMostTokens;
}

Status multiply_directly(const AqlmLinearArgs& args, const AqlmWeight& weight, Context& context) {
  const FloatRows input(args.input);
  const int64_t tokens = input.rows;
  float* books = nullptr;
  float* x = nullptr;
  OPKILN_TRY(context.scratch(x, args.input.numel()));
  prefetch<2>(weight.codebooks, 0, args.codebooks.numel() * size_of(weight.codebook_dtype));
  visit_float(input.dtype, [&](auto zero) {
    for (int64_t t = 0; t < tokens; ++t) {
      const auto* source = args.input.as<decltype(zero)>() + t * input.columns;
      for (int64_t k = 0; k < input.columns; k += kPartLanes) {
        const Part part = load_part(source + k);
        std::memcpy(x + (k / kGroup * tokens + t) * kGroup + k % kGroup, &part, sizeof(part));
      }
    }
  });
  OPKILN_TRY(widen_codebooks(args, context, books));

  const Operands operands{books, x, int64_t{weight.groups} * weight.books};
  decltype(&multiply_strip<1, 1>) multiply = nullptr;
  cpu::visit_count<kMostTokens>(tokens, [&](auto count) {
    multiply = weight.books == 1 ? multiply_strip<1, count()> : multiply_strip<2, count()>;
  });
  // Lookups make a byte of codes worth many of a plain weight.
  const cpu::ShrinkingTasks tasks(ceil_div(weight.rows, kStripRows),
                                  12 * kStripRows * operands.stride, context.threads());
  context.parallel_for(tasks.count(), [&](int64_t task, int /*worker*/) {
    for (auto [strip, end] = tasks.range(task); strip < end; ++strip) {
      // The last strip steps back to end with the weight.
      const int64_t own = strip * kStripRows;
      const int64_t first = std::min<int64_t>(own, weight.rows - kStripRows);
      float sums[(kMostTokens + 1) * kStripRows] = {};
      float scales[kStripRows];
      prefetch(weight.scales, own * size_of(weight.scale_dtype), 128);
      multiply(operands, args.codes.as<uint8_t>() + first * operands.stride, sums);
      scales_as_row(args).load(0, own, kStripRows, scales);
      float* own_sums = sums + (own - first);
      for (int at = 0; at < tokens * kStripRows; at += simd::kLanes) {
        simd::store(own_sums + at,
                    simd::load(own_sums + at) * simd::load(scales + at % kStripRows));
      }
      store_sums<kStripRows>(own_sums, tokens, args.bias, FloatRows(args.output), 0, own);
    }
  });
  return Status::success();
}

}  // namespace opkiln::ops::OPKILN_SIMD
