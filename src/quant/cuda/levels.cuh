// Turns codes of 4 bits into weights through a table of 16 levels, which a warp holds in registers.
//
// There are two ways to look a level up. Byte permutations take five instructions for a pair of
// weights, all in the integer unit. Shuffles take fewer, but pass through shared memory's crossbar.
// Either alone only just keeps up with an H100's memory, so a word's four pairs are shared out.
#pragma once

#include <cstdint>

#include "quant/cuda/codes.cuh"

namespace opkiln::quant::gpu {

// Each lane's share of a table. All of a warp's lanes must call shuffle_level together.
__device__ inline float own_level(const float* levels) { return levels[threadIdx.x % kLevels]; }

// The level of a word's nibble. Bit 4 of the lane's number only chooses between two copies.
template <class Level>
__device__ Level shuffle_level(Level own, uint32_t word, int nibble) {
  return __shfl_sync(kAllLanes, own, word >> 4 * nibble);
}

// Like Unpacker, but it takes a whole word of codes. Its first `Shuffled` pairs take shuffles.
template <class T, int Shuffled = 2>
class LevelUnpacker {
 public:
  static constexpr float kSumFactor = 1;

  LevelUnpacker() = default;

  // A power of two moves from the levels to the scales, and leaves the largest level between 1 and
  // 2. So both fit T whenever the weights do.
  __device__ explicit LevelUnpacker(const float* levels) {
    constexpr uint32_t kExponent = 0x7f800000U;
    constexpr uint32_t kLeast = 0x00800000U;  // 2^-126
    constexpr uint32_t kMost = 0x7e800000U;   // 2^126
    const float level = own_level(levels);
    const uint32_t largest = __reduce_max_sync(kAllLanes, __float_as_uint(level) & kExponent);
    const uint32_t unit = min(max(largest, kLeast), kMost);
    unit_ = __uint_as_float(unit);
    own_ = round_pair<T>({level * __uint_as_float(kLeast + kMost - unit), 0});

    const uint32_t two = own_ | __shfl_down_sync(kAllLanes, own_, 1) << 16;
    const uint32_t next = __shfl_down_sync(kAllLanes, two, 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      low_bytes_[i] = __shfl_sync(kAllLanes, __byte_perm(two, next, 0x6420), 4 * i);
      high_bytes_[i] = __shfl_sync(kAllLanes, __byte_perm(two, next, 0x7531), 4 * i);
    }
  }

  // Of nibbles `s` and `s + 4`.
  __device__ uint32_t weights(uint32_t word, const Groups& groups, int s) const {
    const uint32_t levels =
        s < Shuffled ? shuffle_level(own_, word, s) + (shuffle_level(own_, word, s + 4) << 16)
                     : permuted_pair(word, s);
    return multiply_add<T>(levels, groups.scale, groups.offset);
  }

  __device__ Groups prepare(const ExactGroups& exact) const {
    return {{},
            round_pair<T>(exact.offset),
            round_pair<T>({exact.scale.x * unit_, exact.scale.y * unit_})};
  }

  __device__ Groups prepare(const GroupForm& form, const PlainGroups& stored) const {
    if (kIsHalf<T> || form.scale_dtype == DType::kFloat16) {
      return prepare({widen_pair<__half>(stored.scale), widen_pair<__half>(stored.offset)});
    }
    return prepare({widen_pair<T>(stored.scale), widen_pair<T>(stored.offset)});
  }

 private:
  // Unlike __byte_perm, this keeps bit 3 of each selector, which asks for the byte's sign.
  __device__ static uint32_t permute(uint32_t a, uint32_t b, uint32_t selectors) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(selectors));
    return result;
  }

  // It looks up four codes, so pairs 0 and 1 share all but the last step, as 2 and 3 do.
  __device__ uint32_t permuted_pair(uint32_t word, int s) const {
    const uint32_t indices = permute(word & 0x77777777U, 0, s < 2 ? 0x20 : 0x31);
    const uint32_t is_upper = permute(word << 4, word, s < 2 ? 0xeac8 : 0xfbd9);
    const auto look_up = [&](const uint32_t(&bytes)[4]) {
      return select_bits(is_upper, permute(bytes[2], bytes[3], indices),
                         permute(bytes[0], bytes[1], indices));
    };
    return permute(look_up(low_bytes_), look_up(high_bytes_), s % 2 == 0 ? 0x6240 : 0x7351);
  }

  float unit_;
  uint32_t own_;
  uint32_t low_bytes_[4];
  uint32_t high_bytes_[4];
};

}  // namespace opkiln::quant::gpu
