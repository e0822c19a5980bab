// A packed weight as op arguments, the plain view that kernels read, and products with it:
//
//   struct ProjectArgs : quant::PackedWeightArgs { TensorView x; TensorView y; };
//
//   Status project(const ProjectArgs& args, Context& context) {
//     return quant::matmul(args.x, quant::PackedWeight(args), std::nullopt,
//                          quant::Activations::kFloat, args.y, context);
//   }
//
//   OPKILN_OP(project, ProjectArgs) {
//     op.doc("x w^T");
//     op.input(&ProjectArgs::x, "x", "[..., in_features]", kFloats, "The activations.");
//     quant::declare_packed_weight(op);
//     op.output(&ProjectArgs::y, "y", "[..., out_features]", dtype_of("x"), "The products.");
//     op.kernel(Device::kCpu, project);
//   }
//
// Python calls it as project(x, *weight.op_arguments()).
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>

#include "opkiln/op.h"
#include "opkiln/packed_layout.h"

namespace opkiln::quant {

inline constexpr int64_t kMaxFeatures = int64_t{1} << 30;
inline constexpr int kLevels = 16;  // In a table, which is for codes of 4 bits.

// What a product may do to its activations. For op.choice(), kActivationNames are their names.
enum class Activations : int32_t { kFloat, kInt8, kInt8PerToken };
inline constexpr const char* kActivationNames = "float|int8|int8_per_token";

struct PackedWeightArgs {
  TensorView codes;
  TensorView scales;
  std::optional<TensorView> offsets;
  std::optional<TensorView> zeros;
  std::optional<TensorView> super_scales;
  std::optional<TensorView> permutation;
  int64_t out_features = 0;
  int64_t in_features = 0;
  int64_t bits = 0;
  int64_t group_size = 0;
  int64_t layout = 0;
  std::optional<int64_t> zero_point;
  std::optional<TensorView> levels;
};

Status check_group_size(int64_t group_size);
Status check_levels(const PackedWeightArgs& args);
Status check_packed_weight(const PackedWeightArgs& args, Context& context);

// Adds these arguments, and their checks, to an op whose struct derives from PackedWeightArgs.
// They come last, the rare ones with defaults, since each one that Python passes costs 0.2 us.
template <class Args>
void declare_packed_weight(Op<Args>& op) {
  using Weight = PackedWeightArgs;
  constexpr const char* kPerGroup =
      "[ceil_div(out_features, 16), ceil_div(in_features, group_size), 16]";
  op.input(&Weight::codes, "codes",
           "[ceil_div(out_features, 16), ceil_div(in_features, 32), bits, 16]", DType::kInt32,
           "The tiles of codes.");
  op.input(&Weight::scales, "scales", kPerGroup, kFloats | DType::kInt8,
           "Each group's scale; int8 if super_scales is given, or with levels too, float16.");
  op.input(&Weight::offsets, "offsets", kPerGroup, kFloats | DType::kInt8,
           "Each group's offset; int8 if super_scales is given.");
  op.scalar(&Weight::out_features, "out_features", "The weight's rows.").range(0, kMaxFeatures);
  op.scalar(&Weight::in_features, "in_features", "The weight's columns.").range(0, kMaxFeatures);
  op.scalar(&Weight::bits, "bits", "The width of a code.").range(1, 8).defaults_to("4");
  op.scalar(&Weight::group_size, "group_size",
            "Columns that share a scale: 16 or a multiple of 32.")
      .range(16, kMaxFeatures)
      .defaults_to("32");
  op.scalar(&Weight::layout, "layout", "The version of the packed layout.")
      .range(kLayoutVersion, kLayoutVersion)
      .defaults_to("1");
  op.input(&Weight::zeros, "zeros", kPerGroup, DType::kUInt8,
           "Each group's zero point, in place of zero_point.")
      .defaults_to("None");
  op.input(&Weight::super_scales, "super_scales",
           "[ceil_div(out_features, 16), ceil_div(in_features, 256), S, 16]", kFloats,
           "For each 256 columns, the factor of the scales, then that of any offsets.")
      .defaults_to("None");
  op.input(&Weight::permutation, "permutation", "[in_features]", DType::kInt32,
           "For each stored column, the input feature that it multiplies.")
      .defaults_to("None");
  op.scalar(&Weight::zero_point, "zero_point",
            "The code that stands for zero, if not 2^(bits - 1).")
      .range(0, 255)
      .defaults_to("None");
  op.input(&Weight::levels, "levels", "[16]", DType::kFloat32,
           "What each code of 4 bits stands for, in place of code - zero.")
      .defaults_to("None");
  op.check([](const Args& args, Context& context) { return check_packed_weight(args, context); });
}

// For a weight that has levels, use PackedWeight::value.
struct Group {
  float scale;
  float offset;
  int zero;

  // Rounded once, so that every device gives the same bits.
  OPKILN_HOST_DEVICE float value(int code) const {
    return fmaf(scale, static_cast<float>(code - zero), offset);
  }
};

struct PackedWeight {
  const uint32_t* codes;
  const void* scales;
  const void* offsets = nullptr;
  const uint8_t* zeros = nullptr;
  const void* super_scales = nullptr;
  const int32_t* permutation = nullptr;
  DType scale_dtype;
  DType offset_dtype = DType::kFloat32;
  DType super_dtype = DType::kFloat32;
  int rows;
  int columns;
  int bits;
  int group_size;
  int zero_point;
  int column_tiles;
  int groups;
  int super_groups;
  const float* levels = nullptr;

  explicit PackedWeight(const PackedWeightArgs& args);

  OPKILN_HOST_DEVICE const uint32_t* tile(int64_t row_tile, int64_t column_tile) const {
    return codes + (row_tile * column_tiles + column_tile) * bits * kTileRows;
  }

  // How many factors each super group has.
  OPKILN_HOST_DEVICE int super_factors() const { return offsets != nullptr ? 2 : 1; }

  OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE Group group(int64_t row, int64_t index) const {
    const int64_t at = (row / kTileRows * groups + index) * kTileRows + row % kTileRows;
    Group result{0, 0, zeros != nullptr ? zeros[at] : zero_point};
    if (super_scales == nullptr) {
      result.scale = load_float(scales, scale_dtype, at);
      if (offsets != nullptr) result.offset = load_float(offsets, offset_dtype, at);
      return result;
    }
    const int64_t super = row / kTileRows * super_groups + index * group_size / kSuperGroupSize;
    const int64_t factor_at = super * super_factors() * kTileRows + row % kTileRows;
    const auto scaled = [&](const void* values, int64_t factor) {
      return static_cast<float>(static_cast<const int8_t*>(values)[at]) *
             load_float(super_scales, super_dtype, factor);
    };
    result.scale = scale_dtype == DType::kInt8
                       ? scaled(scales, factor_at)
                       : load_float(scales, scale_dtype, at) *
                             load_float(super_scales, super_dtype, factor_at);
    if (offsets != nullptr) result.offset = scaled(offsets, factor_at + kTileRows);
    return result;
  }

  // `column` counts stored columns; feature() says which input each one belongs to.
  OPKILN_HOST_DEVICE float value(int64_t row, int64_t column) const {
    const uint32_t* words = tile(row / kTileRows, column / kTileColumns) + row % kTileRows;
    const int code = read_code(words, bits, static_cast<int>(column % kTileColumns));
    const Group own = group(row, column / group_size);
    return levels != nullptr ? fmaf(own.scale, levels[code], own.offset) : own.value(code);
  }

  OPKILN_HOST_DEVICE int64_t feature(int64_t column) const {
    return permutation != nullptr ? permutation[column] : column;
  }
};

// The products of opkiln.linear, on the CPU, with its kernels. Tensors are contiguous, and each is
// one of kFloats. Call these outside parallel_for.

// y = x w^T + bias, where x is [..., columns] and y is [..., rows].
Status matmul(const TensorView& x, const PackedWeight& weight,
              const std::optional<TensorView>& bias, Activations activations, const TensorView& y,
              Context& context);

// grad_x = grad_y w.
Status matmul_backward(const TensorView& grad_y, const PackedWeight& weight,
                       const TensorView& grad_x, Context& context);

}  // namespace opkiln::quant
