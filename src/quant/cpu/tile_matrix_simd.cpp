#include "quant/cpu/tile_matrix.h"

#include <type_traits>

#include "kernels/cpu/float_rows.h"

namespace opkiln::quant::OPKILN_SIMD {
namespace {

namespace rows_io = cpu::OPKILN_SIMD;

constexpr int kPrefetchBytes = 1024;

// One tensor of values for each group of a row of tiles.
struct GroupValues {
  int64_t first;  // Where the row of tiles starts, in elements.
  int64_t count;
  int64_t steps_per_group;

  // Calls use(step, lane, values) for each vector of each step.
  template <class T, class Use>
  OPKILN_ALWAYS_INLINE void read(const T* data, int64_t index, int steps, const Use& use) const {
    const T* row = data + first;
    for_each_step(index, steps, steps_per_group, count, [&](int step, int64_t group) {
      const T* values = row + group * kTileRows;
      rows_io::prefetch(values, kPrefetchBytes, 1);
      OPKILN_UNROLL
      for (int lane = 0; lane < kTileRows; lane += kLanes) {
        if constexpr (std::is_integral_v<T>) {
          use(step, lane, simd::to_float(simd::widen(values + lane)));
        } else {
          use(step, lane, simd::load(values + lane));
        }
      }
    });
  }

  template <class Use>
  void read(const void* data, DType dtype, int64_t index, int steps, const Use& use) const {
    visit_float(dtype, [&](auto zero) {
      read(static_cast<const decltype(zero)*>(data), index, steps, use);
    });
  }
};

auto assign(StepValues& target) {
  return [&target](int step, int lane, F32 values) {
    simd::store(&target.converted[step][lane], values);
  };
}

// The factors of the super groups that a chunk covers: two, or one with groups of 16.
struct SuperFactors {
  alignas(64) float values[2][2][kTileRows];
  int shift;  // From a step to its super group.

  SuperFactors(const PackedWeight& weight, int64_t row_tile, int64_t index, int step_shift)
      : shift(3 + step_shift) {
    static_assert(kSuperGroupSize == 8 * kTileColumns && kChunkSteps == 16);
    const int64_t first = index * kChunkSteps >> shift;
    const int count = weight.super_factors() * kTileRows;
    visit_float(weight.super_dtype, [&](auto zero) {
      for (int super = 0; super < 2 >> step_shift; ++super) {
        const int64_t at = std::min<int64_t>(first + super, weight.super_groups - 1);
        const auto* stored = static_cast<const decltype(zero)*>(weight.super_scales) +
                             (row_tile * weight.super_groups + at) * count;
        rows_io::prefetch(stored, kPrefetchBytes / 4, 1);
        for (int lane = 0; lane < count; lane += kLanes) {
          simd::store(&values[super][lane / kTileRows][lane % kTileRows],
                      simd::load(stored + lane));
        }
      }
    });
  }

  auto assign_times(int factor, StepValues& target) const {
    return [this, shift = shift, factor, &target](int step, int lane, F32 steps) {
      simd::store(&target.converted[step][lane],
                  steps * simd::load(&values[step >> shift][factor][lane]));
    };
  }
};

}  // namespace

PackedMatrix::PackedMatrix(const PackedWeight& weight)
    : TileMatrix(weight.rows, weight.columns, weight.bits, weight.zero_point, weight.group_size),
      stored(weight) {
  has_offsets = weight.offsets != nullptr || weight.zeros != nullptr;
  permutation = weight.permutation;
  if (weight.levels != nullptr) zero_point = table.fill(weight.levels);
  while (int64_t{1} << group_shift < steps_per_group) ++group_shift;
  // With groups of 16, the last step may be only padding, and have no group.
  has_plain_groups = (steps_per_group == int64_t{1} << group_shift || weight.groups == 1) &&
                     (steps() - 1) >> group_shift < weight.groups;
  has_plain_scales = has_plain_groups && weight.super_scales == nullptr &&
                     weight.scale_dtype == DType::kFloat16 &&
                     (weight.offsets == nullptr || weight.offset_dtype == DType::kFloat16);
}

void PackedMatrix::load(int64_t row_tile, int64_t index, Chunk& chunk) const {
  const PackedWeight& weight = stored;
  const int steps = chunk.steps = chunk_steps(index);
  chunk.tiles = weight.tile(row_tile, index * kChunkSteps >> step_shift);
  chunk.upcoming = reinterpret_cast<uintptr_t>(chunk.tiles);

  const GroupValues groups{row_tile * weight.groups * kTileRows, weight.groups, steps_per_group};
  if (has_plain_scales && weight.zeros == nullptr) {
    const int64_t first = groups.first + (index * kChunkSteps >> group_shift) * kTileRows;
    chunk.scales.stored = static_cast<const Float16*>(weight.scales) + first;
    if (has_offsets) chunk.offsets.stored = static_cast<const Float16*>(weight.offsets) + first;
    return;
  }
  if (weight.super_scales == nullptr) {
    groups.read(weight.scales, weight.scale_dtype, index, steps, assign(chunk.scales));
    if (weight.offsets != nullptr) {
      groups.read(weight.offsets, weight.offset_dtype, index, steps, assign(chunk.offsets));
    }
  } else {
    const SuperFactors factors(weight, row_tile, index, step_shift);
    const auto scale = factors.assign_times(0, chunk.scales);
    if (weight.scale_dtype == DType::kInt8) {
      groups.read(static_cast<const int8_t*>(weight.scales), index, steps, scale);
    } else {
      groups.read(static_cast<const Float16*>(weight.scales), index, steps, scale);
    }
    if (weight.offsets != nullptr) {
      groups.read(static_cast<const int8_t*>(weight.offsets), index, steps,
                  factors.assign_times(1, chunk.offsets));
    }
  }
  // A group's own zero point is the common one plus an offset.
  if (weight.zeros != nullptr) {
    const auto common = static_cast<float>(zero_point);
    const bool adds = weight.offsets != nullptr;
    groups.read(weight.zeros, index, steps, [&](int step, int lane, F32 zeros) {
      float* offsets = &chunk.offsets.converted[step][lane];
      simd::store(offsets, simd::fma(simd::load(&chunk.scales.converted[step][lane]),
                                     common - zeros, adds ? simd::load(offsets) : F32{}));
    });
  }
}

}  // namespace opkiln::quant::OPKILN_SIMD
