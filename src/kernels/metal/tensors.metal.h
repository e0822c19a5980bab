// How the built-in shaders read and write tensors.
#pragma once

#include "kernels/metal/tiles.h"
#include "opkiln/shader.h"

using namespace metal;

namespace opkiln {

// Takes apart the host's dtypes_of().
inline DType dtype_at(ulong dtypes, int position) {
  return static_cast<DType>(static_cast<int>(dtypes >> (8 * position)) & 0xff);
}

// Loads are packed, since a tensor is aligned only to its element.
struct Floats {
  device const void* data;
  DType dtype;

  bool exists() const { return dtype != DType::kOther; }
  float operator[](long index) const { return load_float(data, dtype, index); }

  float4 four(long index) const {
    if (dtype == DType::kFloat32) {
      device const float* first = static_cast<device const float*>(data) + index;
      return float4(*reinterpret_cast<device const packed_float4*>(first));
    }
    device const ushort* first = static_cast<device const ushort*>(data) + index;
    const ushort4 bits = ushort4(*reinterpret_cast<device const packed_ushort4*>(first));
    if (dtype == DType::kFloat16) return float4(as_type<half4>(bits));
    return as_type<float4>(uint4(bits) << 16U);
  }

  // Zeros stand for all but the first `count`, which may be negative.
  float4 four(long index, int count) const {
    if (count >= 4) return four(index);
    return float4(count > 0 ? (*this)[index] : 0.0F, count > 1 ? (*this)[index + 1] : 0.0F,
                  count > 2 ? (*this)[index + 2] : 0.0F, 0.0F);
  }
};

struct WritableFloats {
  device void* data;
  DType dtype;

  void set(long index, float value) const { store_float(data, dtype, index, value); }
};

inline bool is_float(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

inline long load_integer(device const void* data, DType dtype, long index) {
  if (dtype == DType::kInt64) return static_cast<device const long*>(data)[index];
  if (dtype == DType::kInt32) return static_cast<device const int*>(data)[index];
  if (dtype == DType::kInt16) return static_cast<device const short*>(data)[index];
  if (dtype == DType::kInt8) return static_cast<device const int8_t*>(data)[index];
  return static_cast<device const uchar*>(data)[index];
}

// For a threadgroup of kRowThreads, whose SIMD groups have each reduced their own lanes to `value`:
// gives each SIMD group all of those values, one to a lane, and `neutral` in the other lanes.
inline float share_results(float value, float neutral, threadgroup float* slots, uint index) {
  const uint lane = index % tiles::kLanes;
  if (lane == 0) slots[index / tiles::kLanes] = value;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return lane < tiles::kRowThreads / tiles::kLanes ? slots[lane] : neutral;
}

}  // namespace opkiln
