// CPU instruction sets. A source named *_simd.cpp is compiled once for each one that the target
// has, with OPKILN_SIMD defined as its name; see opkiln/simd.h.
#pragma once

#include <cstdint>

namespace opkiln {

// The first kLevelCount are levels, which sources are compiled for. Within one architecture, a
// processor that has a level has those before it. The others are a level with more instructions for
// products, which a kernel learns of from Context::isa().
enum class Isa : int32_t { kReference, kAvx2, kAvx512, kNeon, kI8mm, kAvxVnni, kAvx512Vnni, kAmx };
inline constexpr int kLevelCount = 5;
inline constexpr int kIsaCount = 8;

constexpr Isa level_of(Isa isa) {
  if (static_cast<int>(isa) < kLevelCount) return isa;
  return isa == Isa::kAvxVnni ? Isa::kAvx2 : Isa::kAvx512;
}

constexpr const char* name_of(Isa isa) {
  constexpr const char* kNames[] = {"reference", "avx2",    "avx512",     "neon",
                                    "i8mm",      "avxvnni", "avx512vnni", "amx"};
  return kNames[static_cast<int>(isa)];
}

// One function for each level, null where the target lacks the level.
template <class Function>
struct PerIsa {
  Function* functions[kLevelCount];
};

}  // namespace opkiln

// OPKILN_DECLARE_SIMD(declaration) declares a function in each level's namespace.
// OPKILN_SIMD_VERSIONS(name) is the PerIsa of those functions.
// clang-format off
#if defined(__x86_64__)
#define OPKILN_DECLARE_SIMD(...) namespace avx2 { __VA_ARGS__; } namespace avx512 { __VA_ARGS__; }
#define OPKILN_SIMD_VERSIONS(name) \
  ::opkiln::PerIsa<decltype(avx2::name)>{{nullptr, avx2::name, avx512::name, nullptr, nullptr}}
#elif defined(__aarch64__)
#define OPKILN_DECLARE_SIMD(...) namespace neon { __VA_ARGS__; } namespace i8mm { __VA_ARGS__; }
#define OPKILN_SIMD_VERSIONS(name) \
  ::opkiln::PerIsa<decltype(neon::name)>{{nullptr, nullptr, nullptr, neon::name, i8mm::name}}
#else
#define OPKILN_DECLARE_SIMD(...) namespace no_simd { __VA_ARGS__; }
#define OPKILN_SIMD_VERSIONS(name) ::opkiln::PerIsa<decltype(no_simd::name)>{}
#endif
// clang-format on
