// How a warp turns a stage into tensor-core operands. The weights are operand A, so they go from
// codes to registers to tensor cores, and are never written anywhere.
#pragma once

#include <cstdint>

#include "quant/cuda/stages.cuh"

namespace opkiln::quant::gpu {

// A warp's view of the stages. `Uniform` promises a layout that is_uniform.
template <class T, Width Kind, class Shape, bool Uniform = false>
class StageReader {
 public:
  static constexpr bool kIsSymmetric = Kind <= Width::kFour;
  using Unpack = std::conditional_t<Kind == Width::kLevels, LevelUnpacker<T, Shape::kLookup>,
                                    Unpacker<T, kIsSymmetric>>;
  using Groups = typename Unpack::Constants;

  // `shared` has layout.table_bytes. It may read the weight, so the kernel ahead must have ended.
  // The block's warps must meet before they read a stage.
  __device__ StageReader(const StageLayout& layout, char* shared, int first_column, int warp,
                         int lane)
      : layout_(layout), form_(layout.form), warp_(warp), lane_(lane) {
    if constexpr (Kind == Width::kLevels) {
      const RoundedLevel<T> level(own_level(layout.levels));
      auto* pairs = reinterpret_cast<PairTable*>(shared + Shape::kEntries * sizeof(Groups));
      if (Shape::kLookup != Lookup::kPermutes) pairs->fill(level.bits, warp, Shape::kWarps);
      unpack_ = {level, pairs};
    }
    // Going forward, lane 4g + t reads line t of rows 2g and 2g + 1. Going backward it needs column
    // g of each eight, which is in line g / 2, and rows 2t, 2t + 1, 2t + 8 and 2t + 9.
    const int j = kIsForward ? lane % 4 : lane / 8;
    pair_ = kept(kIsForward ? lane / 4 : lane % 4);
    Groups* table = reinterpret_cast<Groups*>(shared) + warp * kTiles * 2 * kWarpSize;
    own_entry_ = table + lane;
    read_entry_ = table + pair_;
    const int low = Kind == Width::kWide ? 4 : 0;
    const int width = plane_width(bits(), low);
    const bool has_third_bit = bits() - low == 3;
    const int first_tile = kIsForward ? warp * kTiles * kTilesAcross : warp;
    const auto place = [&](int line) {
      return kept(((first_tile * bits() + line) * kRowPairs + pair_) *
                  static_cast<int>(sizeof(uint2)));
    };
    nibble_line_ = place(j);
    plane_line_ = place(low + j * width / 4);
    plane_shift_ = j * width % 4;
    plane_mask_ = ((1U << width) - 1) * 0x11111111U;
    third_line_ = has_third_bit ? place(low + 2) : plane_line_;
    third_shift_ = j - 2;
    third_mask_ = has_third_bit ? 0x44444444U : 0;
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i)
      steady_pairs_[i / 2][i % 2] = group_pair(first_column, i / 2, i % 2);
    if constexpr (kIsSymmetric) form_.zero_points = kept(form_.zero_points);
  }

  // Decodes the groups of the warp's tiles into its table, one tile for each eight lanes. That way
  // the stored form and the group size cost the same few instructions a stage. With one group a
  // stage, each lane decodes its own.
  __device__ void begin(const char* stage, int first_column) {
    stage_ = stage;
    const GroupForm& form = kIsSymmetric ? form_ : layout_.form;
    const Patch* patches = layout_.patches;
    const GroupArrays arrays{stage + patches[kScales].offset, stage + patches[kOffsets].offset,
                             stage + patches[kZeros].offset, stage + patches[kSuperScales].offset};
    if (Kind == Width::kLevels && !Uniform && layout_.is_steady) {
      __syncwarp();
      visit_level_form(form, [&](const GroupForm& known) {
        const auto decode = [&](int half) {
#pragma unroll
          for (int r = 0; r < kTiles; ++r) {
            groups_[r] = unpack_.prepare(
                read_groups(known, arrays, steady_pairs_[r][half], factor_pair(known, r)));
          }
#pragma unroll
          for (int r = 0; r < kTiles; ++r) own_entry_[(2 * r + half) * kWarpSize] = groups_[r];
        };
        decode(0);
        if (form.splits_tiles) decode(1);
      });
    } else if (kIsSymmetric || Uniform ||
               (Kind != Width::kLevels && layout_.is_steady && form.is_plain)) {
#pragma unroll
      for (int r = 0; r < kTiles; ++r) {
        groups_[r] = unpack_.prepare(
            form, load_plain_groups<kIsSymmetric>(form, arrays, steady_pairs_[r][0]));
      }
      if (Uniform) return;
      __syncwarp();
#pragma unroll
      for (int r = 0; r < kTiles; ++r) own_entry_[2 * r * kWarpSize] = groups_[r];
    } else {
      __syncwarp();
#pragma unroll 1
      for (int entry = 0; entry < 2 * kTiles; entry += form.splits_tiles ? 1 : 2) {
        own_entry_[entry * kWarpSize] = unpack_.prepare(
            read_groups(form, arrays, group_pair(first_column, entry / 2, entry % 2),
                        factor_pair(form, entry / 2)));
      }
    }
    __syncwarp();
  }

  // The operands of steps `step` and `step + 1`, for an even `step`.
  __device__ void read(int step, Fragment (&first)[Shape::kTiles],
                       Fragment (&second)[Shape::kTiles]) const {
    if constexpr (kIsForward) {
#pragma unroll
      for (int r = 0; r < kTiles; ++r) read_forward(r, step / 2, first[r], second[r]);
    } else {
      read_backward(step, first);
      read_backward(step + 1, second);
    }
  }

 private:
  static constexpr bool kIsForward = Shape::kIsForward;
  static constexpr int kTiles = Shape::kTiles;
  static constexpr int kTilesAcross = Shape::kPatchColumns / kTileColumns;
  // Zero if only the layout knows.
  static constexpr int kBits = kIsSymmetric
                                   ? static_cast<int>(Kind)
                                   : (Kind == Width::kNibble || Kind == Width::kLevels ? 4 : 0);

  // Codes as nibbles, in a word for each of two rows.
  struct Nibbles {
    uint2 low;
    uint2 high;
  };

  // Hides how a value was made, or the assembler would make it again in each stage.
  __device__ int kept(int value) const { return __shfl_sync(kAllLanes, value, lane_); }

  __device__ int bits() const { return kBits != 0 ? kBits : layout_.bits; }
  __device__ bool splits_tiles() const {
    return !kIsSymmetric && !Uniform && layout_.form.splits_tiles;
  }

  // Where the groups that this lane decodes are in the patch.
  __device__ int row_tile(int r) const {
    return kIsForward ? warp_ * kTiles + r : 4 * r + lane_ / kRowPairs;
  }

  __device__ int group_pair(int first_column, int r, int half) const {
    const int first_step = first_column / kStepColumns;
    const int step = first_step + 2 * (kIsForward ? lane_ / kRowPairs : warp_) + half;
    const int unit = layout_.form.group_of(step) - layout_.form.group_of(first_step);
    return (row_tile(r) * layout_.patches[kScales].patch_units + unit) * kRowPairs +
           (Uniform ? pair_ : lane_ % kRowPairs);
  }

  __device__ int factor_pair(const GroupForm& form, int r) const {
    return row_tile(r) * (form.has_offsets ? 2 : 1) * kRowPairs + lane_ % kRowPairs;
  }

  // `row_tile` and `column_tile` count from the warp's first.
  __device__ Nibbles load(int row_tile, int column_tile, int first_pair = 0) const {
    const int pairs = (row_tile * kTilesAcross + column_tile) * bits() * kRowPairs + first_pair;
    const char* tile = stage_ + 2 * Shape::kPanelBytes + pairs * sizeof(uint2);
    const auto words = [&](int line) { return *reinterpret_cast<const uint2*>(tile + line); };
    if constexpr (kBits == 4) return {words(nibble_line_)};
    // A known width leaves other codes' bits in each nibble, for nibble_pair to mask.
    const auto join = [&](uint32_t plane, uint32_t third) {
      plane >>= plane_shift_;
      third = __funnelshift_r(third, third, third_shift_);
      if constexpr (kBits == 2) return plane;
      if constexpr (kBits == 3) return select_bits(0x33333333U, plane, third);
      return mask_or(plane, plane_mask_, third & third_mask_);
    };
    const uint2 plane = words(plane_line_);
    const uint2 third = words(third_line_);
    const uint2 joined = {join(plane.x, third.x), join(plane.y, third.y)};
    return Kind == Width::kWide ? Nibbles{words(nibble_line_), joined} : Nibbles{joined};
  }

  __device__ uint32_t weights(uint32_t low, uint32_t high, int s, const Groups& groups) const {
    if constexpr (Kind == Width::kLevels) return unpack_.weights(low, groups, s);
    if constexpr (Kind == Width::kWide)
      return unpack_.weights(byte_pair<T>(low, high, s), groups, 0);
    return unpack_.weights(nibble_pair<T, (kBits != 0 ? kBits : 4)>(low, s), groups, s % 2);
  }

  // Row g of the operands is row 2g of the tile, and row g + 8 is row 2g + 1.
  __device__ void read_forward(int r, int column_tile, Fragment& first, Fragment& second) const {
    const Nibbles rows = load(r, column_tile);
    const Groups* entry = read_entry_ + 2 * r * kWarpSize + column_tile * kRowPairs;
    Groups groups = Uniform ? groups_[r] : entry[0];
#pragma unroll
    for (int s = 0; s < 4; ++s) {
      if (s == 2 && splits_tiles()) groups = entry[kWarpSize];
      uint32_t* words = (s < 2 ? first : second).words + 2 * (s % 2);
      words[0] = weights(rows.low.x, rows.high.x, s, groups.template of_row<T>(0));
      words[1] = weights(rows.low.y, rows.high.y, s, groups.template of_row<T>(1));
    }
  }

  // The operands' rows are the tile's columns. One byte permutation puts the same columns of two
  // rows in a word, and from there the unpacking is the same.
  __device__ void read_backward(int row_tile, Fragment (&halves)[Shape::kTiles]) const {
    const uint32_t selector = lane_ / 4 % 2 == 0 ? 0x5410 : 0x7632;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const Nibbles rows = load(row_tile, 0, 4 * h);
      const uint32_t low = __byte_perm(rows.low.x, rows.low.y, selector);
      const uint32_t high = __byte_perm(rows.high.x, rows.high.y, selector);
      const Groups* entry =
          read_entry_ + row_tile / 4 * 2 * kWarpSize + row_tile % 4 * kRowPairs + 4 * h;
      Groups groups = entry[0];
#pragma unroll
      for (int s = 0; s < 4; ++s) {
        if (s == 2 && splits_tiles()) groups = entry[kWarpSize];
        halves[s / 2].words[2 * h + s % 2] = weights(low, high, s, groups);
      }
    }
  }

  const StageLayout& layout_;
  GroupForm form_;
  Unpack unpack_;
  Groups* own_entry_;  // The table is [kTiles][half of a tile][4 tiles][kRowPairs].
  const Groups* read_entry_;
  const char* stage_ = nullptr;
  Groups groups_[kTiles] = {};
  int steady_pairs_[kTiles][2];
  int warp_;
  int lane_;
  int pair_;
  int nibble_line_;  // The three lines are offsets in bytes.
  int plane_line_;
  int plane_shift_;
  uint32_t plane_mask_;
  int third_line_;
  int third_shift_;
  uint32_t third_mask_;
};

// Lays a warp's sums out in shared memory, by token.
template <class T, Width Kind, class Shape>
__device__ void spill_sums(const float (&sums)[Shape::kTiles][Shape::kTokens / 2], float* shared,
                           int warp, int lane) {
  constexpr float kFactor = StageReader<T, Kind, Shape>::Unpack::kSumFactor;
  const int g = lane / 4;
#pragma unroll
  for (int r = 0; r < Shape::kTiles; ++r) {
#pragma unroll
    for (int i = 0; i < Shape::kTokens / 4; ++i) {
      const int token = i / 2 * 8 + lane % 4 * 2 + i % 2;
      const float* four = sums[r] + i / 2 * 4;
      const float2 values = {four[i % 2] * kFactor, four[i % 2 + 2] * kFactor};
      float* outputs = shared + token * Shape::kSumsPitch + (warp * Shape::kTiles + r) * 16;
      if constexpr (Shape::kIsForward) {
        reinterpret_cast<float2*>(outputs)[g] = values;
      } else {
        outputs[g] = values.x;
        outputs[g + 8] = values.y;
      }
    }
  }
}

}  // namespace opkiln::quant::gpu
