#include "quant/cpu/level_table.h"

#include <algorithm>

#include "quant/byte_levels.h"

namespace opkiln::quant::OPKILN_SIMD {
namespace {

template <class ByteOf>
U32 repeated(const ByteOf& byte_of_code) {
  uint8_t bytes[sizeof(U32)];
  for (int code = 0; code < kLevels; ++code) bytes[code] = static_cast<uint8_t>(byte_of_code(code));
  for (size_t at = kLevels; at < sizeof(U32); at += kLevels)
    std::copy_n(bytes, kLevels, bytes + at);
  return simd::load_as<U32>(bytes);
}

}  // namespace

int LevelTable::fill(const float* stored) {
  const ByteLevels rounded(stored);
  const auto [lowest, highest] = std::minmax_element(rounded.steps, rounded.steps + kLevels);
  levels = stored;
  unit = rounded.unit;
  is_exact = rounded.is_exact;
  is_narrow = *highest - *lowest < 32;
  const int zero_point = is_narrow ? -*lowest : 128;
  bytes = repeated([&](int code) { return rounded.steps[code] + zero_point; });
  signed_bytes = bytes ^ 0x80808080U;
  nibbles[0] = bytes & 0x0f0f0f0fU;
  nibbles[1] = bytes >> 4 & 0x0f0f0f0fU;
  for (int byte = 0; byte < 4; ++byte) {
    float_bytes[byte] =
        repeated([&](int code) { return bit_cast<uint32_t>(stored[code]) >> 8 * byte; });
  }
  return zero_point;
}

}  // namespace opkiln::quant::OPKILN_SIMD
