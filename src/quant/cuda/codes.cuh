// Turns codes into weights, two at a time, with no conversion instruction.
//
// Masked into the low byte of a 16-bit float, a code is already a number: a multiple of the least
// bfloat16, or 1024 + code in float16. One exact multiply-add makes that code - zero, and a second
// makes the weight. A code in the byte's upper nibble, its place 1, only needs other constants, so
// four pairs share one shift.
#pragma once

#include <cstdint>

#include "quant/cuda/groups.cuh"

namespace opkiln::quant::gpu {

template <class T>
inline constexpr uint32_t kCodeBase = kIsHalf<T> ? 0x64006400U : 0;

// The lowest `Bits` of nibbles `s` and `s + 4`, at place s % 2.
template <class T, int Bits = 4>
__device__ uint32_t nibble_pair(uint32_t word, int s) {
  constexpr uint32_t kMask = ((1U << Bits) - 1) * 0x00010001U;
  return mask_or(word >> (s / 2 * 8), kMask << (s % 2 * 4), kCodeBase<T>);
}

// Nibbles `s` and `s + 4` of two words, joined as bytes at place 0.
template <class T>
__device__ uint32_t byte_pair(uint32_t low, uint32_t high, int s) {
  const uint32_t bytes = s % 2 == 0 ? select_bits(0x0f0f0f0fU, low, high << 4)
                                    : select_bits(0x0f0f0f0fU, low >> 4, high);
  return __byte_perm(bytes, kCodeBase<T>, s < 2 ? 0x5250 : 0x5351);
}

// The constants of one group in two rows, as pairs of T.
struct alignas(16) Groups {
  uint32_t by_place[2];
  uint32_t offset;
  uint32_t scale;

  // Those of one row, in both halves.
  template <class T>
  __device__ Groups of_row(int row) const {
    return {{repeat_half<T>(by_place[0], row), repeat_half<T>(by_place[1], row)},
            repeat_half<T>(offset, row),
            repeat_half<T>(scale, row)};
  }
};

// `Symmetric` promises a form that is_symmetric. In bfloat16 one multiply-add is then enough, and
// rounds once, because zero * scale is exact.
template <class T, bool Symmetric>
struct Unpacker {
  using Constants = Groups;
  static constexpr bool kIsFused = Symmetric && !kIsHalf<T>;
  // Fused weights are 2^24 too small, so that the largest float16 scale still fits.
  static constexpr float kSumFactor = kIsFused ? 0x1p24F : 1;

  // code - zero; in bfloat16, over 64.
  __device__ static uint32_t centered(uint32_t codes, const Groups& groups, int place) {
    constexpr uint32_t kLow = kIsHalf<T> ? 0x3c003c00U : 0x7f007f00U;   // 1, or 2^127
    constexpr uint32_t kHigh = kIsHalf<T> ? 0x2c002c00U : 0x7d007d00U;  // A sixteenth of that.
    return multiply_add<T>(codes, place == 0 ? kLow : kHigh, groups.by_place[place]);
  }

  __device__ static uint32_t weights(uint32_t codes, const Groups& groups, int place) {
    if constexpr (kIsFused) return multiply_add<T>(codes, groups.by_place[place], groups.offset);
    return multiply_add<T>(centered(codes, groups, place), groups.scale, groups.offset);
  }

  __device__ static Groups prepare(const ExactGroups& exact) {
    return with_zeros(round_pair<T>(times(exact.scale, kScaleFactor)), round_pair<T>(exact.offset),
                      exact.zeros);
  }

  // The form must fit T.
  __device__ static Groups prepare(const GroupForm& form, const PlainGroups& stored) {
    if constexpr (kIsHalf<T>) {
      return with_zeros(stored.scale, stored.offset, stored.zeros);
    } else if constexpr (kIsFused) {
      const uint32_t scale = round_pair<T>(times(widen_pair<__half>(stored.scale), 0x1p109F));
      const uint32_t minus_zeros = __byte_perm(stored.zeros, 0x80, 0x4140);
      return {{scale, multiply<T>(scale, 0x3d803d80U)}, multiply<T>(scale, minus_zeros), 0};
    } else {
      if (form.scale_dtype == DType::kBFloat16) {
        return with_zeros(multiply<T>(stored.scale, 0x42804280U), stored.offset, stored.zeros);
      }
      return prepare(
          {widen_pair<__half>(stored.scale), widen_pair<__half>(stored.offset), stored.zeros});
    }
  }

 private:
  static constexpr float kScaleFactor = kIsHalf<T> ? 1 : 64;

  __device__ static float2 times(float2 pair, float factor) {
    return {pair.x * factor, pair.y * factor};
  }

  __device__ static Groups with_zeros(uint32_t scale, uint32_t offset, uint32_t zeros) {
    const uint32_t negated = __byte_perm(zeros, kCodeBase<T> | 0x8000, 0x5150);
    if constexpr (kIsHalf<T>) {
      // At place 1 a code stands beside 64, not 1024, so 960 is added.
      return {{negated, multiply_add<T>(negated, 0x3c003c00U, 0x63806380U)}, offset, scale};
    } else {
      const uint32_t zero = multiply<T>(negated, 0x7f007f00U);
      return {{zero, zero}, offset, scale};
    }
  }
};

// Eight weights from `column`, a multiple of 8, with the bits that the CPU gives.
__device__ inline void read_exact(const PackedWeight& weight, int row, int column,
                                  float (&values)[8]) {
  const uint32_t* words = weight.tile(row / kTileRows, column / kTileColumns) + row % kTileRows;
  const Group group = weight.group(row, column / weight.group_size);
  uint32_t pairs[4] = {};
  for (int low = 0; low < weight.bits; low += plane_width(weight.bits, low)) {
    const uint32_t mask = ((1U << plane_width(weight.bits, low)) - 1) * 0x00010001U;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const BitPosition at = locate(weight.bits, low, (column & 24) + 2 * j);
      pairs[j] |= ((words[at.line * kTileRows] >> at.bit) & mask) << low;
    }
  }
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    const auto code = static_cast<int>((pairs[k / 2] >> (16 * (k % 2))) & 0xffffU);
    values[k] = weight.levels != nullptr ? fmaf(group.scale, weight.levels[code], group.offset)
                                         : group.value(code);
  }
}

}  // namespace opkiln::quant::gpu
