// Turns codes of 4 bits into weights through a table of 16 levels.
//
// The short way looks two codes up at once, in shared memory. Where that has no room or no time,
// byte permutations do it in registers, with twice the instructions.
#pragma once

#include <cstdint>

#include "quant/cuda/codes.cuh"

namespace opkiln::quant::gpu {

// Each lane's share of a table.
__device__ inline float own_level(const float* levels) { return levels[threadIdx.x % kLevels]; }

// The exact level of a word's nibble, for a whole warp. Bit 4 only chooses between two copies.
__device__ inline float shuffle_level(float own, uint32_t word, int nibble) {
  return __shfl_sync(kAllLanes, own, word >> 4 * nibble);
}

// A lane's level as T. A power of two moves from the levels to the scales, and leaves the largest
// level between 1 and 2. So both fit T whenever the weights do.
template <class T>
struct RoundedLevel {
  float unit;
  uint32_t bits;

  // All of a warp's lanes must call this together.
  __device__ explicit RoundedLevel(float level) {
    constexpr uint32_t kExponent = 0x7f800000U;
    constexpr uint32_t kLeast = 0x00800000U;  // 2^-126
    constexpr uint32_t kMost = 0x7e800000U;   // 2^126
    const uint32_t largest = __reduce_max_sync(kAllLanes, __float_as_uint(level) & kExponent);
    const uint32_t power = min(max(largest, kLeast), kMost);
    unit = __uint_as_float(power);
    bits = round_pair<T>({level * __uint_as_float(kLeast + kMost - power), 0});
  }
};

// The two levels of each byte of codes. Every lane has a copy in its own bank.
struct alignas(16) PairTable {
  uint32_t pairs[kLevels * kLevels][kWarpSize];
  uint32_t guess[kLevels];

  // One warp's share, from its lanes' RoundedLevel::bits.
  __device__ void fill(uint32_t own, int warp, int warps) {
    const int lane = threadIdx.x % kWarpSize;
    uint32_t lows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) lows[i] = __shfl_sync(kAllLanes, own, 4 * i + lane / 8);
#pragma unroll 1
    for (int high = warp; high < kLevels; high += warps) {
      const uint32_t upper = __shfl_sync(kAllLanes, own, high) << 16;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t pair = lows[i] | upper;
        reinterpret_cast<uint4*>(pairs[high * kLevels + 4 * i])[lane] = {pair, pair, pair, pair};
      }
    }
  }

  // For a whole block, while the kernel ahead finishes. That one may yet write the levels, so each
  // warp must call confirm() before it looks anything up.
  template <class T>
  __device__ void fill_early(const float* levels) {
    const int thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
    if (thread < kWarpSize) {
      const RoundedLevel<T> level(__ldcv(levels + thread % kLevels));
      if (thread < kLevels) guess[thread] = level.bits;
    }
    __syncthreads();
    fill(guess[thread % kLevels], thread / kWarpSize,
         blockDim.x * blockDim.y * blockDim.z / kWarpSize);
    __syncthreads();
  }

  // After a wrong guess every warp writes the whole table, so none has to wait for another.
  __device__ void confirm(uint32_t own) {
    if (__all_sync(kAllLanes, own == guess[threadIdx.x % kLevels])) return;
    fill(own, 0, 1);
    __syncwarp();
  }
};

// The levels' low bytes and their high bytes, in each lane's registers.
class BytePlanes {
 public:
  BytePlanes() = default;

  // For a whole warp, from its lanes' RoundedLevel::bits.
  __device__ explicit BytePlanes(uint32_t own) {
    const uint32_t two = own | __shfl_down_sync(kAllLanes, own, 1) << 16;
    const uint32_t next = __shfl_down_sync(kAllLanes, two, 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      low_[i] = __shfl_sync(kAllLanes, __byte_perm(two, next, 0x6420), 4 * i);
      high_[i] = __shfl_sync(kAllLanes, __byte_perm(two, next, 0x7531), 4 * i);
    }
  }

  // It looks up four codes, so pairs 0 and 1 share all but the last step, as 2 and 3 do.
  __device__ uint32_t pair(uint32_t word, int s) const {
    const uint32_t indices = permute(word & 0x77777777U, 0, s < 2 ? 0x20 : 0x31);
    const uint32_t is_upper = permute(word << 4, word, s < 2 ? 0xeac8 : 0xfbd9);
    const auto look_up = [&](const uint32_t(&bytes)[4]) {
      return select_bits(is_upper, permute(bytes[2], bytes[3], indices),
                         permute(bytes[0], bytes[1], indices));
    };
    return permute(look_up(low_), look_up(high_), s % 2 == 0 ? 0x6240 : 0x7351);
  }

 private:
  // Unlike __byte_perm, this keeps bit 3 of each selector, which asks for the byte's sign.
  __device__ static uint32_t permute(uint32_t a, uint32_t b, uint32_t selectors) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(selectors));
    return result;
  }

  uint32_t low_[4];
  uint32_t high_[4];
};

// Like Groups.
struct alignas(8) LevelGroups {
  uint32_t offset;
  uint32_t scale;

  template <class T>
  __device__ LevelGroups of_row(int row) const {
    return {repeat_half<T>(offset, row), repeat_half<T>(scale, row)};
  }
};

// Which two of a word's codes are its pair s, and how their levels are found.
enum class Lookup {
  kPermutes,  // Nibbles s and s + 4, as in codes.cuh, from BytePlanes.
  kNibbles,   // The same, from a PairTable.
  kBytes,     // Byte s, from a PairTable. It saves three instructions a word.
};

// Like Unpacker, but it takes a whole word of codes.
template <class T, Lookup How>
class LevelUnpacker {
 public:
  using Constants = LevelGroups;
  static constexpr float kSumFactor = 1;

  LevelUnpacker() = default;

  __device__ LevelUnpacker(RoundedLevel<T> level, const PairTable* table)
      : unit_(level.unit),
        column_(shared_address(table) + threadIdx.x % kWarpSize * sizeof(uint32_t)) {
    if constexpr (How == Lookup::kPermutes) planes_ = BytePlanes(level.bits);
  }

  __device__ uint32_t weights(uint32_t word, const LevelGroups& groups, int s) const {
    return multiply_add<T>(levels(word, s), groups.scale, groups.offset);
  }

  __device__ LevelGroups prepare(const ExactGroups& exact) const {
    return {round_pair<T>(exact.offset),
            round_pair<T>({exact.scale.x * unit_, exact.scale.y * unit_})};
  }

  __device__ LevelGroups prepare(const GroupForm& form, const PlainGroups& stored) const {
    if (kIsHalf<T> || form.scale_dtype == DType::kFloat16) {
      return prepare({widen_pair<__half>(stored.scale), widen_pair<__half>(stored.offset)});
    }
    return prepare({widen_pair<T>(stored.scale), widen_pair<T>(stored.offset)});
  }

 private:
  // A dot product of bytes picks the codes out and makes the address, in one instruction.
  __device__ uint32_t levels(uint32_t word, int s) const {
    constexpr uint32_t kRowBytes = sizeof(PairTable::pairs[0]);
    if constexpr (How == Lookup::kPermutes) {
      return planes_.pair(word, s);
    } else if constexpr (How == Lookup::kBytes) {
      return load(__dp4a(word, kRowBytes << 8 * s, column_));
    } else {
      const uint32_t uppers = (s % 2 == 0 ? word << 4 : word) & 0xf0f0f0f0U;
      return load(__dp4a(uppers, (kRowBytes / kLevels | kRowBytes << 16) << s / 2 * 8, column_));
    }
  }

  __device__ static uint32_t load(uint32_t address) {
    return *static_cast<const uint32_t*>(__cvta_shared_to_generic(address));
  }

  float unit_;
  uint32_t column_;
  BytePlanes planes_;
};

// Calls `body` with `form`. Where that is how a format with levels stores its scales, the compiler
// knows which, and drops the branches that would cost more than the lookups do.
template <class Body>
__device__ void visit_level_form(const GroupForm& form, const Body& body) {
  const auto call_with = [&](DType scale_dtype, bool has_super_scales, DType super_dtype) {
    GroupForm known = form;
    known.scale_dtype = known.offset_dtype = scale_dtype;
    known.has_super_scales = has_super_scales;
    known.super_dtype = super_dtype;
    known.has_offsets = known.has_zeros = false;
    body(known);
  };
  if (form.scaling == Scaling::kFloat16) {
    call_with(DType::kFloat16, false, {});
  } else if (form.scaling == Scaling::kFloat32) {
    call_with(DType::kFloat32, false, {});
  } else if (form.scaling == Scaling::kInt8ByFloat16) {
    call_with(DType::kInt8, true, DType::kFloat16);
  } else if (form.scaling == Scaling::kFloat16ByFloat32) {
    call_with(DType::kFloat16, true, DType::kFloat32);
  } else {
    body(form);
  }
}

}  // namespace opkiln::quant::gpu
