// The AMX products on plain C++ in place of the tile instructions, as Intel's manual has them.
#include <cstring>
#include <stdexcept>

#include "amx_stand_in.h"
#include "kernels/cpu/amx_gemm.h"
#include "ops/sdpa/tiles.h"
#include "quant/cpu/matmul.h"

namespace opkiln::testing::OPKILN_SIMD {
namespace {

using cpu::kAmxRows;

struct PlainTiles {
  static inline thread_local cpu::AmxTile registers[8];
  static inline thread_local bool is_configured = false;

  static void configure() { is_configured = true; }
  static void release() { is_configured = false; }

  static auto& rows_of(int tile) {
    if (!is_configured) throw std::logic_error("a tile is used with no configuration");
    return registers[tile].pairs;
  }

  template <int Tile>
  static void zero() {
    std::memset(rows_of(Tile), 0, sizeof(cpu::AmxTile));
  }
  template <int Tile>
  static void load(const void* rows, int64_t pitch) {
    for (int row = 0; row < kAmxRows; ++row) {
      std::memcpy(rows_of(Tile)[row], static_cast<const char*>(rows) + row * pitch, 64);
    }
  }
  template <int Tile>
  static void stream(const void* rows, int64_t pitch) {
    load<Tile>(rows, pitch);
  }
  template <int Tile>
  static void store(void* rows, int64_t pitch) {
    for (int row = 0; row < kAmxRows; ++row) {
      std::memcpy(static_cast<char*>(rows) + row * pitch, rows_of(Tile)[row], 64);
    }
  }
  template <int Sums, int X, int Weights>
  static void multiply() {
    auto& sums = rows_of(Sums);
    const auto& x = rows_of(X);
    const auto& weights = rows_of(Weights);
    const auto even = [](uint32_t pair) { return bit_cast<float>(pair << 16); };
    const auto odd = [](uint32_t pair) { return bit_cast<float>(pair & 0xffff0000U); };
    for (int m = 0; m < kAmxRows; ++m) {
      for (int k = 0; k < kAmxRows; ++k) {
        for (int n = 0; n < kAmxRows; ++n) {
          sums[m][n] =
              bit_cast<uint32_t>(bit_cast<float>(sums[m][n]) + even(x[m][k]) * even(weights[k][n]) +
                                 odd(x[m][k]) * odd(weights[k][n]));
        }
      }
    }
  }
};

class PlainPanels final : public cpu::OPKILN_SIMD::PanelSource {
 public:
  explicit PlainPanels(const quant::PackedWeight& weight) : weight_(weight) {}

  void fill(int64_t first_output, int64_t first_input, int depth, float* panel) const override {
    constexpr int kWidth = cpu::OPKILN_SIMD::kPanelWidth;
    for (int at = 0; at < depth * kWidth; ++at) {
      const int64_t row = first_output + at % kWidth;
      panel[at] = row < weight_.rows ? weight_.value(row, first_input + at / kWidth) : 0;
    }
  }

 private:
  const quant::PackedWeight& weight_;
};

}  // namespace

Status amx_linear(const AmxLinearArgs& args, Context& context) {
  using cpu::OPKILN_SIMD::FloatRows;
  const quant::PackedWeight weight(args);
  const cpu::AmxKernel kernel = cpu::amx_kernel_of<PlainTiles>();
  if (args.from_float_panels) {
    return amx_gemm(FloatRows(args.x, weight.permutation), PlainPanels(weight), args.bias,
                    FloatRows(args.y), context, kernel);
  }
  return matmul_amx(args.x, quant::OPKILN_SIMD::PackedMatrix(weight),
                    args.activations == quant::Activations::kInt8, args.bias, args.y, context,
                    kernel);
}

Status amx_sdpa(const ops::SdpaArgs& args, Context& context) {
  return ops::OPKILN_SIMD::sdpa_amx(args, context, cpu::amx_kernel_of<PlainTiles>());
}

}  // namespace opkiln::testing::OPKILN_SIMD
