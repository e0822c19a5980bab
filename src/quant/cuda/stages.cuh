// What the two pipelined kernels share: how a stage lies in shared memory, and how a warp turns it
// into tensor-core operands.
//
// A block computes some outputs for some tokens, and a stage is 128 of the depth. It holds the
// activations, and a patch of each of the weight's arrays just as they are stored. The weights are
// operand A, so they go from codes to registers to tensor cores, and are never written anywhere.
#pragma once

#include <cstdint>

#include "quant/cuda/codes.cuh"
#include "quant/cuda/kernels.cuh"
#include "quant/cuda/levels.cuh"

namespace opkiln::quant::gpu {

inline constexpr int kStageDepth = 128;
inline constexpr int kStageSteps = kStageDepth / kStepColumns;
// Activations lie in panels of 64 values a token, whose 16-byte pieces are XORed with token % 8.
inline constexpr int kPanelRowBytes = 128;
inline constexpr int kPanelSteps = 4;
inline constexpr int kStageAlignment = 1024;

// A block's share: each of its warps has `Tiles` fragments of 16 outputs, for all its tokens.
template <Direction Way, int Warps, int Tiles, int Tokens>
struct BlockShape {
  static constexpr bool kIsForward = Way == Direction::kForward;
  static constexpr int kWarps = Warps;
  static constexpr int kThreads = Warps * kWarpSize;
  static constexpr int kTiles = Tiles;
  static constexpr int kTokens = Tokens;
  static constexpr int kOutputs = Warps * Tiles * 16;
  static constexpr int kPatchRows = kIsForward ? kOutputs : kStageDepth;
  static constexpr int kPatchColumns = kIsForward ? kStageDepth : kOutputs;
  static constexpr int kPanelBytes = Tokens * kPanelRowBytes;
  static constexpr int kEntries = Warps * Tiles * 2 * kWarpSize;  // Of the warps' tables of groups.
  static constexpr Lookup kLookup = Lookup::kPermutes;
  // Finished sums lie by token. The padding spreads a warp's stores over the banks.
  static constexpr int kSumsPitch = kOutputs + 4;
  static constexpr int kSumsBytes = Tokens * kSumsPitch * sizeof(float);

  static_assert(kIsForward || Tiles == 2, "going backward, a warp takes one tile's columns");
  static_assert(kSuperGroupSize % kPatchColumns == 0, "a patch has one super group");
};

enum Array { kCodes, kScales, kOffsets, kZeros, kSuperScales, kArrayCount };

// One of the weight's arrays, [row tiles][units][unit_bytes], and its patch in a stage.
struct Patch {
  const char* data;  // Null if the weight has no such array.
  int units;
  int unit_bytes;
  int patch_units;
  int offset;
};

struct StageLayout {
  GroupForm form;
  Patch patches[kArrayCount];
  const float* levels;
  int bits;
  int row_tiles;
  int copied_bytes;
  int bytes;
  int table_bytes;
  bool is_steady;   // Each stage has its groups at the same places.
  bool is_uniform;  // Steady, plain, and going forward with one group a stage.

  template <class Shape>
  StageLayout(const PackedWeight& weight, Shape /*shape*/)
      : form(weight),
        levels(weight.levels),
        bits(weight.bits),
        row_tiles(static_cast<int>(ceil_div(weight.rows, kTileRows))),
        copied_bytes(2 * Shape::kPanelBytes),
        bytes(copied_bytes) {
    const auto place = [&](Array array, const void* data, int units, int64_t row_bytes, int taken) {
      const auto unit_bytes = static_cast<int>(row_bytes * kTileRows);
      patches[array] = {static_cast<const char*>(data), units, unit_bytes, taken, bytes};
      if (data == nullptr) return;
      const int size = Shape::kPatchRows / kTileRows * taken * unit_bytes;
      copied_bytes += size;
      bytes += static_cast<int>(round_up(size, 128));
    };
    constexpr int kColumns = Shape::kPatchColumns;
    const int size = weight.group_size;
    const bool is_even = kColumns % size == 0 || size % kColumns == 0 || weight.groups == 1;
    const int groups =
        std::min(static_cast<int>(ceil_div(kColumns, size)) + (is_even ? 0 : 1), weight.groups);
    is_steady = is_even || !Shape::kIsForward;
    is_uniform = is_steady && form.is_plain && Shape::kIsForward && groups == 1;
    place(kCodes, weight.codes, weight.column_tiles, 4 * bits, kColumns / kTileColumns);
    place(kScales, weight.scales, weight.groups, size_of(weight.scale_dtype), groups);
    place(kOffsets, weight.offsets, weight.groups, size_of(weight.offset_dtype), groups);
    place(kZeros, weight.zeros, weight.groups, 1, groups);
    place(kSuperScales, weight.super_scales, weight.super_groups,
          size_of(weight.super_dtype) * weight.super_factors(), 1);
    bytes = static_cast<int>(round_up(bytes, kStageAlignment));
    table_bytes = Shape::kEntries * (levels != nullptr ? sizeof(LevelGroups) : sizeof(Groups));
    if (levels != nullptr && Shape::kLookup != Lookup::kPermutes) table_bytes += sizeof(PairTable);
  }

  __device__ int unit_of(int array, int column) const {
    if (array == kCodes) return column / kTileColumns;
    return array == kSuperScales ? column / kSuperGroupSize : form.group_of(column / kStepColumns);
  }
};

// A few kinds of kernel serve every width and form, which keeps the build short. The first three
// are for a steady, symmetric form of that many bits.
enum class Width { kTwo = 2, kThree = 3, kFour = 4, kNarrow, kNibble, kWide, kLevels };

template <Width Kind>
using WidthConstant = std::integral_constant<Width, Kind>;

template <class Shape, class Body>
decltype(auto) visit_plain_width(const StageLayout& layout, const Body& body) {
  if (layout.form.is_symmetric && layout.is_steady) {
    if (layout.bits == 4) return body(WidthConstant<Width::kFour>{});
    if constexpr (Shape::kIsForward) {
      if (layout.bits == 3) return body(WidthConstant<Width::kThree>{});
      if (layout.bits == 2) return body(WidthConstant<Width::kTwo>{});
    }
  }
  if (layout.bits < 4) return body(WidthConstant<Width::kNarrow>{});
  if (layout.bits > 4) return body(WidthConstant<Width::kWide>{});
  return body(WidthConstant<Width::kNibble>{});
}

template <class Shape, class Body>
decltype(auto) visit_width(const StageLayout& layout, const Body& body) {
  if (layout.levels != nullptr) return body(WidthConstant<Width::kLevels>{});
  return visit_plain_width<Shape>(layout, body);
}

// How the work is dealt out. `parts` consecutive blocks share the depth of the same results.
struct Schedule {
  int output_blocks;
  int token_blocks;
  int stages;
  int parts;
  int tokens;
  Segments segments;

  int64_t blocks() const { return int64_t{output_blocks} * token_blocks * parts; }
};

inline Schedule make_schedule(const Input& x, const Output& y, int outputs, int tokens) {
  return {static_cast<int>(ceil_div(y.columns, outputs)),
          x.segments.blocks(x.tokens, tokens),
          static_cast<int>(ceil_div(x.depth, kStageDepth)),
          1,
          x.tokens,
          x.segments};
}

template <class Shape>
struct BlockWork : TokenBlock {
  int first_output;
  int part;
  int first_stage;
  int end_stage;

  __device__ explicit BlockWork(const Schedule& schedule) {
    // Blocks that run together form a band a few token blocks wide, so they share both operands.
    constexpr unsigned kBand = 8;
    const unsigned block = blockIdx.x / schedule.parts;
    const unsigned band = block / (kBand * schedule.output_blocks);
    const unsigned within = block % (kBand * schedule.output_blocks);
    const unsigned width = min(kBand, schedule.token_blocks - band * kBand);
    first_output = within / width * Shape::kOutputs;
    TokenBlock::operator=(
        schedule.segments.find<Shape::kTokens>(band * kBand + within % width, schedule.tokens));
    part = blockIdx.x % schedule.parts;
    first_stage = part * schedule.stages / schedule.parts;
    end_stage = (part + 1) * schedule.stages / schedule.parts;
  }

  __device__ int first_row_tile(int stage) const {
    return (Shape::kIsForward ? first_row + first_output : stage * kStageDepth) / kTileRows;
  }
  __device__ int first_column(int stage) const {
    return Shape::kIsForward ? stage * kStageDepth : first_output;
  }
};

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

// Writes share `share` of `shares` of the block's tokens. total(place) gives four finished sums.
template <class T, class Shape, class Total>
__device__ void write_sums(const Output& y, const BlockWork<Shape>& work, const float* shared,
                           int share, int shares, const Total& total) {
  constexpr int kQuads = Shape::kOutputs / 4;
  constexpr int kTokensAtOnce = Shape::kThreads / kQuads;
  const int output = threadIdx.x % kQuads * 4;
  const int column = work.first_output + output;
  if (column >= y.columns) return;
  const float4 bias = {y.bias_of(column), y.bias_of(column + 1), y.bias_of(column + 2),
                       y.bias_of(column + 3)};
  const bool is_vector = y.columns % 4 == 0 && y.permutation == nullptr &&
                         y.dtype != DType::kFloat32 &&
                         reinterpret_cast<uintptr_t>(y.data) % sizeof(uint2) == 0;
  const auto for_each_token = [&](const auto& store) {
#pragma unroll 2
    for (int m = share * kTokensAtOnce + threadIdx.x / kQuads; m < work.tokens;
         m += shares * kTokensAtOnce) {
      const float4 sums = total(shared + m * Shape::kSumsPitch + output);
      const int64_t token = work.first_token + m;
      const float scale = y.scale_of(token);
      store(token, float4{fmaf(sums.x, scale, bias.x), fmaf(sums.y, scale, bias.y),
                          fmaf(sums.z, scale, bias.z), fmaf(sums.w, scale, bias.w)});
    }
  };
  if (is_vector) {
    for_each_token([&](int64_t token, float4 values) {
      *reinterpret_cast<uint2*>(static_cast<T*>(y.data) + token * y.columns + column) = {
          round_pair<T>({values.x, values.y}), round_pair<T>({values.z, values.w})};
    });
  } else {
    for_each_token([&](int64_t token, float4 values) {
#pragma unroll 1
      for (int i = 0; i < 4; ++i) {
        y.store(token, column + i,
                i == 0 ? values.x : (i == 1 ? values.y : (i == 2 ? values.z : values.w)));
      }
    });
  }
}

__device__ inline float4 add(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

__device__ inline float4 own_sums(const float* place) {
  return *reinterpret_cast<const float4*>(place);
}

}  // namespace opkiln::quant::gpu
