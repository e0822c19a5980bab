// A float matrix product whose weights are made on demand, one cache-sized panel at a time, so
// that no dense copy of them ever exists.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/cpu/float_rows.h"
#include "opkiln/context.h"
#include "opkiln/simd.h"

namespace opkiln::cpu::OPKILN_SIMD {

inline constexpr int kPanelWidth = simd::kLanes == 16 ? 64 : 16;
inline constexpr int kPanelDepth = 512;

class PanelSource {
 public:
  // Sets panel[d * kPanelWidth + c] to the weight from input `first_input + d` to output
  // `first_output + c`, for d < depth. Entries past the last output are ignored, but best finite.
  // The panel has room for kPanelDepth inputs. Called from several threads at once.
  virtual void fill(int64_t first_output, int64_t first_input, int depth, float* panel) const = 0;

 protected:
  ~PanelSource() = default;
};

// y = x w + bias, summed in float. With AMX, bfloat16 activations round the weights to bfloat16.
Status panel_gemm(const FloatRows& x, const PanelSource& weights,
                  const std::optional<TensorView>& bias, const FloatRows& y, Context& context);

}  // namespace opkiln::cpu::OPKILN_SIMD
