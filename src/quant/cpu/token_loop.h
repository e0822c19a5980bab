// The loop of the kernels for one token, whatever their arithmetic. Its streams are unrolled: every
// instruction saved leaves room for more reads in flight.
#pragma once

#include <cstdint>

#include "quant/cpu/token.h"
#include "quant/cpu/token_scales.h"
#include "quant/visit_bits.h"

namespace opkiln::quant::OPKILN_SIMD {

// The lines to prefetch while one stream's tile is multiplied.
struct Upcoming {
  uintptr_t origin;
  const int64_t* distances;

  uintptr_t operator()(int line) const { return origin + distances[line]; }
};

// Dots<Bits, Steps>(x, table).multiply(tile, upcoming, dots) gives the dot products of a tile's
// steps, and prefetches `Bits` upcoming lines at an even pace.
template <int Bits, class Form, template <int, int> class Dots, class Step>
__attribute__((flatten)) void multiply_token(const PackedMatrix& weights, const Streams& streams,
                                             const Step* x, float* sums) {
  const Form form(weights, streams);
  const int count = streams.count;
  const int64_t tiles = weights.stored.column_tiles;
  const int64_t spacing = streams.spacing * tiles * Bits * kTileRows;
  const int64_t ahead = tuning().prefetch_distance(count);
  const uint32_t* const first = weights.stored.tile(streams.first, 0);
  // Nothing has prefetched a task's first lines, and its streams should not wait for them in turn.
  for (int64_t done = 0; streams.start_task && done < ahead; done += 64) {
    for (int stream = 0; stream < count; ++stream) prefetch(first + stream * spacing, done, 1);
  }

  // Memory is fastest when the streams take turns line by line, though they are used tile by tile.
  int64_t distances[kMostStreams * Bits] = {};
  for (int line = 0; line < Bits; ++line) {
    for (int stream = 0; stream < count; ++stream) {
      distances[line * count + stream] = stream * spacing * 4 + line * 64 + ahead;
    }
  }

  F32 totals[kMostStreams][kTileVectors] = {};
  for (int64_t index = 0; index < tiles; ++index, x += Form::kSteps) {
    const Dots<Bits, Form::kSteps> token(x, weights.table);
    const uint32_t* tile = first + index * Bits * kTileRows;
    const auto origin = reinterpret_cast<uintptr_t>(tile);
    cpu::keep_in_memory(distances);  // Or the compiler would copy them all to the stack.
    typename Form::Cursor cursor = form.first_cursor(index);
    OPKILN_UNROLL
    for (int stream = 0; stream < kMostStreams; ++stream) {
      F32 dots[Form::kSteps][kTileVectors];
      token.multiply(tile, {origin, distances + stream * Bits}, dots);
      form.add(cursor, dots, x, totals[stream]);
      if (stream + 1 == count) break;
      // Hidden, here and in the form, or the compiler would spill each stream's addresses.
      tile += spacing;
      hide_value(tile);
      form.next_stream(cursor);
    }
  }
  OPKILN_UNROLL
  for (int at = 0; at < kMostStreams * kTileVectors; ++at) {
    simd::store(sums + at * kLanes, totals[at / kTileVectors][at % kTileVectors]);
  }
}

inline bool is_like_gguf(const PackedMatrix& weights) {
  const PackedWeight& stored = weights.stored;
  return stored.scale_dtype == DType::kInt8 && stored.super_dtype == DType::kFloat16 &&
         stored.zeros == nullptr && stored.groups == weights.steps();
}

template <template <int, int> class Dots, class Step>
TokenKernel<Step>* token_kernel(const PackedMatrix& weights) {
  if (weights.has_plain_scales && weights.step_shift == 0) {
    return visit_bits(weights.bits, [](auto bits) {
      return &multiply_token<bits(), PlainScales<Float16>, Dots, Step>;
    });
  }
  if (!is_like_gguf(weights)) return nullptr;
  // Only the widths and groups that GGUF has, which bounds the build's size.
  const int bits = weights.bits;
  const int group = weights.stored.group_size;
  if (group == 16 && bits == 2) return &multiply_token<2, SuperScales<2>, Dots, Step>;
  if (group == 16 && bits == 3) return &multiply_token<3, SuperScales<2>, Dots, Step>;
  if (group == 32 && bits == 4) return &multiply_token<4, SuperScales<1>, Dots, Step>;
  if (group == 32 && bits == 5) return &multiply_token<5, SuperScales<1>, Dots, Step>;
  if (group == 16 && bits == 6) return &multiply_token<6, SuperScales<2>, Dots, Step>;
  return nullptr;
}

// The same for weights with a table, in the forms that imports have.
template <template <int, int> class Dots, class Step>
TokenKernel<Step>* table_token_kernel(const PackedMatrix& weights) {
  const PackedWeight& stored = weights.stored;
  const bool has_only_scales = weights.has_plain_groups && !weights.has_offsets;
  if (weights.step_shift != 0) {
    const bool is_like_nvfp4 =
        has_only_scales && stored.scale_dtype == DType::kFloat16 &&
        (stored.super_scales == nullptr || stored.super_dtype == DType::kFloat32);
    return is_like_nvfp4 ? &multiply_token<4, HalfTileScales, Dots, Step> : nullptr;
  }
  if (weights.has_plain_scales) return &multiply_token<4, PlainScales<Float16>, Dots, Step>;
  if (has_only_scales && stored.scale_dtype == DType::kFloat32) {
    return &multiply_token<4, PlainScales<float>, Dots, Step>;
  }
  return is_like_gguf(weights) ? &multiply_token<4, SuperScales<1>, Dots, Step> : nullptr;
}

}  // namespace opkiln::quant::OPKILN_SIMD
