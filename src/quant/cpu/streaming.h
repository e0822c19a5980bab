// What the float and int8 products share: how activations are laid out, and the loop that streams
// the weights once for a few tokens.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cpu/barriers.h"
#include "kernels/cpu/blocking.h"
#include "kernels/cpu/float_rows.h"
#include "kernels/cpu/tuning.h"
#include "opkiln/context.h"
#include "quant/cpu/tile_matrix.h"

namespace opkiln::quant::OPKILN_SIMD {

using cpu::hide_value;
using cpu::OPKILN_SIMD::crossovers;
using cpu::OPKILN_SIMD::FloatRows;
using cpu::OPKILN_SIMD::prefetch;
using cpu::OPKILN_SIMD::prefetch_address;
using cpu::OPKILN_SIMD::store_sums;
using cpu::OPKILN_SIMD::tuning;

inline constexpr int kMostStreams = cpu::OPKILN_SIMD::kCompiledTuning.most_streams;

// The most tokens of one streaming kernel.
inline constexpr int kStreamedTokens = kLanes == 16 ? 8 : 4;
// And of several in turn, on a chunk that stays in L1.
inline constexpr int kMostStreamedSlots = 32;

// With AVX-512, a load for each multiply-add would set the pace: an Ice Lake makes little more than
// one a cycle. So the tiles of two streams share each broadcast, as a tile's vectors do elsewhere.
inline constexpr int kJoinedStreams = kTileVectors == 1 ? 2 : 1;
inline constexpr int kJoinedVectors = kJoinedStreams * kTileVectors;

// For the kernels that take any weights. Past two tokens the arithmetic sets the pace.
constexpr int streams_for(int64_t tokens) { return tokens <= 2 ? 2 : kJoinedStreams; }

template <int StreamCount>
inline constexpr int kBytesAhead = StreamCount == 1 ? 4096 : 1024;

// Call it for each tile that is used, so that the prefetches are spread out.
template <int Bits, int StreamCount = 1>
OPKILN_ALWAYS_INLINE void prefetch_upcoming(uintptr_t tile) {
  prefetch_address(tile + kBytesAhead<StreamCount>, kTileBytes<Bits>);
}

// Streaming kernels exist for powers of two, which bounds the build's size.
inline int64_t streamed_slots(int64_t tokens) {
  const int64_t rest = tokens % kStreamedTokens;
  return tokens - rest + (rest <= 2 ? rest : round_up(rest, 4));
}

template <int Most = kStreamedTokens, class Body>
auto visit_streamed_slots(int64_t slots, const Body& body) {
  if constexpr (Most > 1) {
    if (slots < Most) return visit_streamed_slots<Most / 2>(slots, body);
  }
  return body(std::integral_constant<int, Most>{});
}

// Activations as [chunk][slot][step], where a slot holds a token. A kernel finds each of its
// tokens at a constant distance, and successive calls read one stream.
template <class Step>
struct StepGrid {
  Step* steps = nullptr;
  int64_t chunks = 0;
  int64_t slots = 0;

  Status allocate(Context& context) { return context.scratch(steps, chunks * slots * kChunkSteps); }
  Step* at(int64_t chunk, int64_t slot) const {
    return steps + (chunk * slots + slot) * kChunkSteps;
  }

  void clear(int64_t slot) const {
    for (int64_t chunk = 0; chunk < chunks; ++chunk)
      std::fill_n(at(chunk, slot), kChunkSteps, Step{});
  }
};

// The rows of tiles that a thread reads at once.
struct Streams {
  int64_t first;
  int64_t spacing;
  int count;
  bool start_task;
};

// Calls multiply(streams, sums), which adds to sums[stream][slot][row], and then
// finish(sums, first_row) with the sums of each row of tiles. `multiply` takes as long for fewer
// than `joined` streams as for that many.
template <class Multiply, class Finish>
void share_rows(const TileMatrix& weights, const FloatRows& y, int64_t slots, int most_streams,
                int joined, Context& context, const Multiply& multiply, const Finish& finish) {
  const int64_t bytes = weights.columns * weights.bits * kTileRows / 8;
  const cpu::ShrinkingTasks tasks(ceil_div(weights.row_tiles(), joined), joined * bytes * slots,
                                  context.threads());
  context.parallel_for(tasks.count(), [&](int64_t task, int /*worker*/) {
    const int64_t begin = tasks.range(task).first * joined;
    const int64_t end = std::min(tasks.range(task).second * joined, weights.row_tiles());
    const int fitting = std::max(tuning().streams_for((end - begin) * bytes), joined);
    const int64_t spacing = ceil_div(end - begin, std::min(most_streams, fitting));
    for (int64_t first = begin; first < begin + spacing; ++first) {
      const auto count = static_cast<int>(ceil_div(end - first, spacing));
      alignas(64) float sums[kJoinedStreams * kMostStreamedSlots * kTileRows];
      std::fill_n(sums, std::max(count, joined) * slots * kTileRows, 0.0F);
      for (int stream = 0; stream < count; ++stream) {
        for (int64_t token = 0; token < y.rows; ++token)
          y.prefetch_for_store(token, (first + stream * spacing) * kTileRows);
      }
      multiply(Streams{first, spacing, count, first == begin}, sums);
      for (int stream = 0; stream < count; ++stream) {
        finish(sums + stream * slots * kTileRows, (first + stream * spacing) * kTileRows);
      }
    }
  });
}

// Adds the products of a chunk from each stream to sums[stream][token][row], whose streams are
// `pitch` apart.
template <class Step>
using StreamKernel = void(const TileMatrix& weights, const Chunk* chunks, int streams,
                          const Step* x, float* sums, int64_t pitch);

// Where a token's sums start, for one of the joined streams' vectors.
constexpr int64_t offset_of_sums(int token, int vector, int64_t pitch) {
  return vector / kTileVectors * pitch + token * kTileRows + vector % kTileVectors * kLanes;
}

// One step's scales or offsets, for all the joined streams' vectors.
OPKILN_ALWAYS_INLINE void read_joined(const Chunk* chunks, StepValues Chunk::*kind, int64_t step,
                                      int group_shift, F32* values) {
  OPKILN_UNROLL
  for (int stream = 0; stream < kJoinedStreams; ++stream) {
    (chunks[stream].*kind).read(step, step >> group_shift, values + stream * kTileVectors);
  }
}

// Nothing has prefetched a task's first lines, and the kernel should not wait for them in turn.
inline void prefetch_start(const Chunk& chunk) {
  chunk.scales.prefetch_all();
  chunk.offsets.prefetch_all();
  prefetch_address(chunk.upcoming, kBytesAhead<2>);
}

// share_rows for any weights, a chunk at a time. kernel_for(slots) gives the kernel for up to
// kStreamedTokens.
template <class Step, class KernelFor, class Finish>
void stream_weights(const TileMatrix& weights, const StepGrid<Step>& x, const FloatRows& y,
                    const KernelFor& kernel_for, Context& context, const Finish& finish) {
  const int64_t last_slot = (x.slots - 1) / kStreamedTokens * kStreamedTokens;
  StreamKernel<Step>* const widest = kernel_for(kStreamedTokens);
  StreamKernel<Step>* const last = kernel_for(x.slots - last_slot);
  const auto multiply = [&](const Streams& streams, float* sums) {
    Chunk chunks[streams_for(1)];
    // A stream with no partner is joined to itself.
    const int count = std::max(streams.count, kJoinedStreams);
    const int64_t spacing = streams.count > 1 ? streams.spacing : 0;
    for (int64_t index = 0; index < x.chunks; ++index) {
      for (int stream = 0; stream < count; ++stream) {
        weights.load(streams.first + stream * spacing, index, chunks[stream]);
        if (streams.start_task && index == 0) prefetch_start(chunks[stream]);
      }
      for (int64_t slot = 0; slot <= last_slot; slot += kStreamedTokens) {
        (slot < last_slot ? widest : last)(weights, chunks, count, x.at(index, slot),
                                           sums + slot * kTileRows, x.slots * kTileRows);
      }
    }
  };
  share_rows(weights, y, x.slots, streams_for(x.slots), kJoinedStreams, context, multiply, finish);
}

}  // namespace opkiln::quant::OPKILN_SIMD
