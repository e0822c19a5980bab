// The stage between stored weights and the matrix kernels. It hands them tiles with plain float
// scales and offsets, whatever the stored form, so the kernels vary only with the width.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/cpu/float_rows.h"
#include "opkiln/packed_weight.h"
#include "opkiln/tensor_view.h"
#include "quant/cpu/level_table.h"

namespace opkiln::quant::OPKILN_SIMD {

// A step is one pass over a tile, under one scale for each row. With groups of 16 a tile takes two
// steps, and in each the other half of the activations is zero.
inline constexpr int kChunkSteps = 16;

// A scale, or an offset, for each step and row.
struct StepValues {
  alignas(64) float converted[kChunkSteps][kTileRows];
  // The common form, fp16 in groups of 2^n steps, is read in place. That keeps the reads from
  // memory even.
  const Float16* stored = nullptr;

  // `group` is the step, shifted right by the matrix's group_shift.
  OPKILN_ALWAYS_INLINE void read(int64_t step, int64_t group, F32* values) const {
    if (__builtin_expect(stored == nullptr, 0)) return read(converted[step], values);
    cpu::OPKILN_SIMD::prefetch(stored + group * kTileRows, kChunkBytes, 1);
    read(stored + group * kTileRows, values);
  }

  void prefetch_all() const {
    if (stored != nullptr) cpu::OPKILN_SIMD::prefetch(stored, 0, kChunkBytes);
  }

 private:
  static constexpr int kChunkBytes = kChunkSteps * kTileRows * sizeof(Float16);

  template <class T>
  static OPKILN_ALWAYS_INLINE void read(const T* source, F32* values) {
    OPKILN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) values[v] = simd::load(source + v * kLanes);
  }
};

// Up to kChunkSteps steps of one row of tiles.
struct Chunk {
  StepValues scales;
  StepValues offsets;
  // For a matrix that has no tiles of its own to point at.
  alignas(64) uint32_t spare_tiles[kChunkSteps * 4 * kTileRows];
  const uint32_t* tiles;
  uintptr_t upcoming;  // The stored weights from this address on are soon needed.
  int steps;
};

// Its weights are scale * (code - zero_point) + offset, or scale * level + offset.
class TileMatrix {
 public:
  int64_t rows;
  int64_t columns;
  int bits;
  int zero_point;
  int step_shift;  // A tile takes 1 << step_shift steps.
  int64_t steps_per_group;
  int group_shift = 0;  // From a step to its index among the values that are read in place.
  bool has_offsets = false;
  bool nibbles_in_order = false;  // Nibble p of line j is column 8j + p, as in plain 4-bit rows.
  const int32_t* permutation = nullptr;
  LevelTable table;

  bool has_table() const { return table.levels != nullptr; }
  int64_t row_tiles() const { return ceil_div(rows, kTileRows); }
  int64_t steps() const { return ceil_div(columns, kTileColumns) << step_shift; }
  int64_t chunks() const { return ceil_div(steps(), kChunkSteps); }
  int chunk_columns() const { return kChunkSteps * kTileColumns >> step_shift; }
  int chunk_steps(int64_t index) const {
    return static_cast<int>(std::min<int64_t>(steps() - index * kChunkSteps, kChunkSteps));
  }

  // Leaves chunk.offsets alone unless has_offsets.
  virtual void load(int64_t row_tile, int64_t index, Chunk& chunk) const = 0;

 protected:
  TileMatrix(int64_t rows, int64_t columns, int bits, int zero_point, int64_t group_size)
      : rows(rows),
        columns(columns),
        bits(bits),
        zero_point(zero_point),
        step_shift(group_size < kTileColumns ? 1 : 0),
        steps_per_group(ceil_div(group_size, kTileColumns)) {}
  ~TileMatrix() = default;
};

// Calls body(step, group) for the steps of chunk `index`. A step that holds only padding gets the
// last group.
template <class Body>
OPKILN_ALWAYS_INLINE void for_each_step(int64_t index, int steps, int64_t steps_per_group,
                                        int64_t groups, const Body& body) {
  const int64_t first = index * kChunkSteps;
  if (steps_per_group == 1 && first + kChunkSteps <= groups) {
    OPKILN_UNROLL
    for (int step = 0; step < kChunkSteps; ++step) body(step, first + step);
    return;
  }
  int64_t group = first / steps_per_group;
  int64_t left = steps_per_group - first % steps_per_group;
  for (int step = 0; step < steps; ++step) {
    body(step, std::min(group, groups - 1));
    if (--left == 0) {
      left = steps_per_group;
      ++group;
    }
  }
}

class PackedMatrix final : public TileMatrix {
 public:
  explicit PackedMatrix(const PackedWeight& weight);
  void load(int64_t row_tile, int64_t index, Chunk& chunk) const override;

  const PackedWeight& stored;
  bool has_plain_groups;  // A step's group is `step >> group_shift`.
  bool has_plain_scales;  // And the scales and any offsets are float16, with no factors.
};

}  // namespace opkiln::quant::OPKILN_SIMD
