// What the two pipelined kernels share: how the work is dealt out, how a stage lies in shared
// memory, and how the sums are written.
//
// A block computes some outputs for some tokens, and a stage is 128 of the depth. It holds the
// activations, and a patch of each of the weight's arrays just as they are stored.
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
