// The innermost loop of the AMX product, over the few instructions that it needs. CI has no AMX, so
// its tests give the same loop a plain stand-in for them.
#pragma once

#include <cstdint>

namespace opkiln::cpu {

inline constexpr int kAmxRows = 16;
inline constexpr int kAmxDepth = 32;
// The kernel keeps two by two tiles of sums, which halves the loads for each product.
inline constexpr int kAmxBlock = 2 * kAmxRows;
// The outputs that are made and stored together.
inline constexpr int kAmxStrip = 2 * kAmxBlock;

// A word is two bfloat16 values of neighbouring inputs. Activations are [token][pair], and weights
// [pair][output].
struct alignas(64) AmxTile {
  uint32_t pairs[kAmxRows][kAmxDepth / 2];
};

// kAmxDepth inputs of kAmxBlock tokens or outputs.
struct AmxStep {
  AmxTile tiles[2];
};

struct AmxCall {
  const AmxStep* x;
  const AmxStep* weights;
  int steps;
  bool is_half;  // Only the first tile of x holds tokens.
  bool adds;     // To what `sums` holds.
  float* sums;   // [token][kAmxStrip]
  // Each step prefetches this many more bytes into L2.
  uintptr_t upcoming;
  int upcoming_bytes;
  // A thread's sums may stay in its tiles from one call to the next, in place of `adds`.
  bool resumes = false;
  bool pauses = false;
};

struct AmxKernel {
  void (*begin)();  // Each thread calls these around its calls.
  void (*end)();
  void (*multiply)(const AmxCall& call);
};

namespace amx_detail {

// Tiles 0 to 3 are sums, 4 and 5 activations, and 6 and 7 weights.
template <class Tiles, bool IsHalf>
void multiply(const AmxCall& call) {
  constexpr int64_t kPitch = kAmxStrip * sizeof(float);
  float* const first = call.sums;
  float* const second = first + kAmxRows * kAmxStrip;
  if (call.adds) {
    Tiles::template load<0>(first, kPitch);
    Tiles::template load<1>(first + kAmxRows, kPitch);
    if (!IsHalf) Tiles::template load<2>(second, kPitch);
    if (!IsHalf) Tiles::template load<3>(second + kAmxRows, kPitch);
  } else if (!call.resumes) {
    Tiles::template zero<0>();
    Tiles::template zero<1>();
    if (!IsHalf) Tiles::template zero<2>();
    if (!IsHalf) Tiles::template zero<3>();
  }
  const AmxStep* x = call.x;
  const AmxStep* weights = call.weights;
  uintptr_t upcoming = call.upcoming;
  const int bytes = call.upcoming_bytes;
  for (int step = call.steps; step > 0; --step, ++x, ++weights) {
    Tiles::template load<4>(x->tiles, 64);
    Tiles::template stream<6>(weights->tiles, 64);
    Tiles::template multiply<0, 4, 6>();
    Tiles::template stream<7>(weights->tiles + 1, 64);
    Tiles::template multiply<1, 4, 7>();
    if (!IsHalf) {
      Tiles::template load<5>(x->tiles + 1, 64);
      Tiles::template multiply<2, 5, 6>();
      Tiles::template multiply<3, 5, 7>();
    }
    for (const uintptr_t end = upcoming + bytes; upcoming < end; upcoming += 64) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(upcoming), 0, 2);
    }
  }
  if (call.pauses) return;
  Tiles::template store<0>(first, kPitch);
  Tiles::template store<1>(first + kAmxRows, kPitch);
  if (!IsHalf) Tiles::template store<2>(second, kPitch);
  if (!IsHalf) Tiles::template store<3>(second + kAmxRows, kPitch);
}

}  // namespace amx_detail

template <class Tiles>
AmxKernel amx_kernel_of() {
  return {Tiles::configure, Tiles::release, [](const AmxCall& call) {
            call.is_half ? amx_detail::multiply<Tiles, true>(call)
                         : amx_detail::multiply<Tiles, false>(call);
          }};
}

// The processor's own instructions. Only for Isa::kAmx.
AmxKernel amx_kernel();

}  // namespace opkiln::cpu
