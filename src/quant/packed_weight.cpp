#include "opkiln/packed_weight.h"

#include <algorithm>
#include <cinttypes>

namespace opkiln::quant {
namespace {

Status check_step_dtype(const char* name, const TensorView& steps, bool has_super_scales) {
  OPKILN_REQUIRE((steps.dtype == DType::kInt8) == has_super_scales, "%s must be %s, got %s", name,
                 has_super_scales ? "int8 when super_scales is given"
                                  : "float32 or float16 or bfloat16 unless super_scales is given",
                 name_of(steps.dtype));
  return Status::success();
}

Status check_permutation(const TensorView& permutation, Context& context) {
  const int64_t count = permutation.size(0);
  bool* seen = nullptr;
  OPKILN_TRY(context.scratch(seen, count));
  std::fill_n(seen, count, false);
  for (int64_t column = 0; column < count; ++column) {
    const int32_t feature = permutation.as<int32_t>()[column];
    OPKILN_REQUIRE(feature >= 0 && feature < count && !seen[feature],
                   "permutation must hold each of 0 to %" PRId64 " once, got %d at %" PRId64,
                   count - 1, feature, column);
    seen[feature] = true;
  }
  return Status::success();
}

}  // namespace

Status check_levels(const PackedWeightArgs& args) {
  if (!args.levels) return Status::success();
  OPKILN_REQUIRE(args.bits == 4, "levels are for codes of 4 bits, got %" PRId64, args.bits);
  OPKILN_REQUIRE(!args.zeros && !args.zero_point, "levels leave no place for zeros or zero_point");
  if (args.levels->device != Device::kCpu) return Status::success();
  const float* levels = args.levels->as<float>();
  OPKILN_REQUIRE(std::all_of(levels, levels + kLevels, [](float it) { return std::isfinite(it); }),
                 "levels must be finite, but it holds NaN or infinity");
  return Status::success();
}

Status check_group_size(int64_t group_size) {
  OPKILN_REQUIRE(group_size == 16 || (group_size > 0 && group_size % kTileColumns == 0),
                 "group_size must be 16 or a multiple of 32, got %" PRId64, group_size);
  return Status::success();
}

Status check_packed_weight(const PackedWeightArgs& args, Context& context) {
  OPKILN_TRY(check_group_size(args.group_size));
  OPKILN_REQUIRE(args.zero_point.value_or(0) < (1 << args.bits),
                 "zero_point must be a code of %" PRId64 " bits, got %" PRId64, args.bits,
                 *args.zero_point);
  OPKILN_TRY(check_levels(args));
  const bool has_super_scales = args.super_scales.has_value();
  const bool is_like_nvfp4 = args.levels && args.scales.dtype == DType::kFloat16;
  if (!is_like_nvfp4) OPKILN_TRY(check_step_dtype("scales", args.scales, has_super_scales));
  if (args.offsets) OPKILN_TRY(check_step_dtype("offsets", *args.offsets, has_super_scales));
  if (has_super_scales) {
    OPKILN_REQUIRE(kSuperGroupSize % args.group_size == 0,
                   "group_size must divide 256 when super_scales is given, got %" PRId64,
                   args.group_size);
    OPKILN_REQUIRE(args.super_scales->size(2) == (args.offsets ? 2 : 1),
                   "super_scales must have 2 factors with offsets and 1 without, got %" PRId64,
                   args.super_scales->size(2));
  }
  // Reading it on a GPU would cost a synchronization, so kernels there guard each index instead.
  if (args.permutation && args.permutation->device == Device::kCpu) {
    return check_permutation(*args.permutation, context);
  }
  return Status::success();
}

PackedWeight::PackedWeight(const PackedWeightArgs& args)
    : codes(args.codes.as<uint32_t>()),
      scales(args.scales.data),
      scale_dtype(args.scales.dtype),
      rows(static_cast<int>(args.out_features)),
      columns(static_cast<int>(args.in_features)),
      bits(static_cast<int>(args.bits)),
      group_size(static_cast<int>(args.group_size)),
      zero_point(static_cast<int>(args.zero_point.value_or(1 << (bits - 1)))),
      column_tiles(static_cast<int>(args.codes.size(1))),
      groups(static_cast<int>(args.scales.size(1))),
      super_groups(static_cast<int>(ceil_div(args.in_features, kSuperGroupSize))) {
  if (args.offsets) {
    offsets = args.offsets->data;
    offset_dtype = args.offsets->dtype;
  }
  if (args.super_scales) {
    super_scales = args.super_scales->data;
    super_dtype = args.super_scales->dtype;
  }
  if (args.levels) levels = args.levels->as<float>();
  if (args.zeros) zeros = args.zeros->as<uint8_t>();
  if (args.permutation) permutation = args.permutation->as<int32_t>();
}

}  // namespace opkiln::quant
