// Reads the scale, offset and zero point of a group, for two neighbouring rows at once.
#pragma once

#include <cstdint>

#include "quant/cuda/operands.cuh"

namespace opkiln::quant::gpu {

// A step is 16 columns: the depth of one tensor-core product, and the smallest group.
inline constexpr int kStepColumns = 16;
inline constexpr int kRowPairs = kTileRows / 2;

// Scales without offsets, as MXFP4, NF4, IQ4_XS and NVFP4 store them.
enum class Scaling { kFloat16, kFloat32, kInt8ByFloat16, kFloat16ByFloat32, kOther };

// How a weight stores its groups.
struct GroupForm {
  DType scale_dtype;
  DType offset_dtype;
  DType super_dtype = DType::kFloat32;
  Scaling scaling = Scaling::kOther;
  bool has_offsets = true;
  bool has_zeros = false;
  bool has_super_scales = false;
  bool has_levels = false;
  bool splits_tiles;  // Groups of 16.
  bool is_plain;      // One 16-bit dtype and whole tiles, which has a shorter path.
  // Plain, with float16 scales, no offsets, and one zero point that is a power of two.
  bool is_symmetric = false;
  uint32_t zero_points;  // A byte for each of two rows.

  GroupForm(DType dtype, int group_size, int groups, int zero)
      : scale_dtype(dtype),
        offset_dtype(dtype),
        splits_tiles(group_size == kStepColumns),
        is_plain(size_of(dtype) == 2 && !splits_tiles),
        zero_points(zero * 0x0101),
        last_group_(groups - 1) {
    const uint64_t steps = group_size / kStepColumns;
    while ((uint64_t{1} << shift_) < steps) ++shift_;
    reciprocal_ = static_cast<uint32_t>(((uint64_t{1} << (31 + shift_)) + steps - 1) / steps);
  }

  explicit GroupForm(const PackedWeight& weight)
      : GroupForm(weight.scale_dtype, weight.group_size, weight.groups, weight.zero_point) {
    has_offsets = weight.offsets != nullptr;
    has_zeros = weight.zeros != nullptr;
    has_super_scales = weight.super_scales != nullptr;
    has_levels = weight.levels != nullptr;
    super_dtype = weight.super_dtype;
    if (has_offsets) offset_dtype = weight.offset_dtype;
    is_plain = is_plain && offset_dtype == scale_dtype && !has_super_scales;
    is_symmetric = is_plain && scale_dtype == DType::kFloat16 && !has_offsets && !has_zeros &&
                   (weight.zero_point & (weight.zero_point - 1)) == 0;
    if (!has_offsets) scaling = scaling_of_dtypes();
  }

  // Whether tensor cores can take these weights in `dtype`. Scales of a wider range than float16
  // are there because the weights need it, but NF4 and NVFP4 have float32 for its precision.
  bool fits(DType dtype) const {
    const auto is_narrow = [&](DType stored) {
      return stored == DType::kFloat16 || (has_levels && stored == DType::kFloat32);
    };
    const bool is_half = has_super_scales ? is_narrow(super_dtype)
                                          : is_narrow(scale_dtype) && is_narrow(offset_dtype);
    return dtype == DType::kBFloat16 || (dtype == DType::kFloat16 && is_half);
  }

  // Padding belongs to the last group. The reciprocal is exact for any step below 2^31.
  __device__ int group_of(int step) const {
    return min(static_cast<int>(__umulhi(2U * step, reciprocal_) >> shift_), last_group_);
  }

 private:
  Scaling scaling_of_dtypes() const {
    if (!has_super_scales) {
      if (scale_dtype == DType::kBFloat16) return Scaling::kOther;
      return scale_dtype == DType::kFloat16 ? Scaling::kFloat16 : Scaling::kFloat32;
    }
    if (scale_dtype == DType::kInt8) {
      return super_dtype == DType::kFloat16 ? Scaling::kInt8ByFloat16 : Scaling::kOther;
    }
    return super_dtype == DType::kFloat32 ? Scaling::kFloat16ByFloat32 : Scaling::kOther;
  }

  int last_group_;
  int shift_ = 0;
  uint32_t reciprocal_;
};

// In global or in shared memory. They are indexed by pairs of rows.
struct GroupArrays {
  const void* scales;
  const void* offsets;
  const void* zeros;
  const void* super_scales;
};

struct ExactGroups {
  float2 scale;
  float2 offset;
  uint32_t zeros;
};

// A plain form as it is stored. Loading is apart from converting, so that loads can overlap.
struct PlainGroups {
  uint32_t scale;
  uint32_t offset;
  uint32_t zeros;
};

template <class Index>
__device__ uint2 load_stored_pair(const void* data, DType dtype, Index pair) {
  if (dtype == DType::kFloat32) return static_cast<const uint2*>(data)[pair];
  if (dtype == DType::kInt8) return {static_cast<const uint16_t*>(data)[pair], 0};
  return {static_cast<const uint32_t*>(data)[pair], 0};
}

__device__ inline float2 widen_stored_pair(uint2 stored, DType dtype) {
  if (dtype == DType::kFloat16) return widen_pair<__half>(stored.x);
  if (dtype == DType::kBFloat16) return widen_pair<__nv_bfloat16>(stored.x);
  return {__uint_as_float(stored.x), __uint_as_float(stored.y)};
}

// Two signed bytes as floats: beside 2^23, a float's last place is worth one.
__device__ inline float2 widen_bytes(uint32_t bytes) {
  const auto widen = [&](uint32_t selector) {
    return __uint_as_float(__byte_perm(bytes ^ 0x8080U, 0x4b000000U, selector)) - (0x1p23F + 128);
  };
  return {widen(0x7440), widen(0x7441)};
}

// Any form. `factor` is the pair of super_scales that multiplies the scales.
template <class Index>
__device__ ExactGroups read_groups(const GroupForm& form, const GroupArrays& arrays, Index pair,
                                   Index factor) {
  const uint2 scale = load_stored_pair(arrays.scales, form.scale_dtype, pair);
  uint2 offset = {};
  uint32_t zeros = form.zero_points;
  if (form.has_offsets) offset = load_stored_pair(arrays.offsets, form.offset_dtype, pair);
  if (form.has_zeros) zeros = static_cast<const uint16_t*>(arrays.zeros)[pair];

  ExactGroups groups;
  if (form.has_super_scales) {
    const uint2 scale_factor = load_stored_pair(arrays.super_scales, form.super_dtype, factor);
    uint2 offset_factor = {};
    if (form.has_offsets) {
      offset_factor = load_stored_pair(arrays.super_scales, form.super_dtype, factor + kRowPairs);
    }
    const auto scaled = [&](uint2 steps, DType dtype, uint2 stored_factor) {
      const float2 values =
          dtype == DType::kInt8 ? widen_bytes(steps.x) : widen_pair<__half>(steps.x);
      const float2 factors = widen_stored_pair(stored_factor, form.super_dtype);
      return float2{values.x * factors.x, values.y * factors.y};
    };
    groups.scale = scaled(scale, form.scale_dtype, scale_factor);
    groups.offset = scaled(offset, DType::kInt8, offset_factor);
  } else {
    groups.scale = widen_stored_pair(scale, form.scale_dtype);
    groups.offset = widen_stored_pair(offset, form.offset_dtype);
  }
  groups.zeros = zeros;
  return groups;
}

template <bool Symmetric, class Index>
__device__ PlainGroups load_plain_groups(const GroupForm& form, const GroupArrays& arrays,
                                         Index pair) {
  PlainGroups stored{static_cast<const uint32_t*>(arrays.scales)[pair], 0, form.zero_points};
  if constexpr (!Symmetric) {
    if (form.has_offsets) stored.offset = static_cast<const uint32_t*>(arrays.offsets)[pair];
    if (form.has_zeros) stored.zeros = static_cast<const uint16_t*>(arrays.zeros)[pair];
  }
  return stored;
}

}  // namespace opkiln::quant::gpu
