#include "kernels/cpu/amx_kernel.h"

#include <algorithm>

namespace opkiln::cpu {

#if defined(__x86_64__)
namespace {

// Assembly, because GCC 12's intrinsics don't tell the compiler which memory they read.
struct Tiles {
  static void configure() {
    struct alignas(64) {
      uint8_t palette = 1;
      uint8_t reserved[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    std::fill_n(config.row_bytes, 8, 64);
    std::fill_n(config.rows, 8, kAmxRows);
    asm volatile("ldtilecfg %0" : : "m"(config));
  }
  // Or the kernel would save the tiles at every switch, and the core could not sleep deeply.
  static void release() { asm volatile("tilerelease"); }

  template <int Tile>
  static void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
  }
  template <int Tile>
  static void load(const void* rows, int64_t pitch) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(rows), "r"(pitch), "i"(Tile) : "memory");
  }
  // A load that leaves L1 to the others.
  template <int Tile>
  static void stream(const void* rows, int64_t pitch) {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" : : "r"(rows), "r"(pitch), "i"(Tile) : "memory");
  }
  template <int Tile>
  static void store(void* rows, int64_t pitch) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(rows), "r"(pitch), "i"(Tile) : "memory");
  }
  template <int Sums, int X, int Weights>
  static void multiply() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(X), "i"(Weights));
  }
};

}  // namespace

AmxKernel amx_kernel() { return amx_kernel_of<Tiles>(); }
#else
AmxKernel amx_kernel() { return {}; }
#endif

}  // namespace opkiln::cpu
