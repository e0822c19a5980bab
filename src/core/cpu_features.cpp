#include "core/cpu_features.h"

#include <strings.h>

#if defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace opkiln::core {
namespace {

#if defined(__x86_64__)
struct Cpuid {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;

  Cpuid(unsigned leaf, unsigned subleaf) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

bool may_use_amx() {
#if defined(__linux__) && !defined(__ANDROID__)
  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA, which older system headers lack.
  constexpr long kRequestPermission = 0x1023;
  constexpr long kTileData = 18;
  constexpr unsigned kTilesAndBFloat16 = 1U << 24 | 1U << 22;
  return (Cpuid(7, 0).edx & kTilesAndBFloat16) == kTilesAndBFloat16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

// The test for a level matches its compiler flags in cmake/OpkilnOps.cmake.
Isas probe() {
  Isas isas;
  const auto add = [&](Isa isa, bool is_there) {
    isas[static_cast<int>(isa)] = is_there;
    return is_there;
  };
  add(Isa::kReference, true);
#if defined(__x86_64__)
  __builtin_cpu_init();
  const bool avx2 =
      add(Isa::kAvx2, (Cpuid(1, 0).ecx & bit_F16C) != 0 && __builtin_cpu_supports("avx2") &&
                          __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2"));
  constexpr unsigned kAvxVnni = 1U << 4;
  add(Isa::kAvxVnni, avx2 && Cpuid(7, 0).eax >= 1 && (Cpuid(7, 1).eax & kAvxVnni) != 0);
  const bool avx512 = add(Isa::kAvx512, avx2 && __builtin_cpu_supports("avx512f") &&
                                            __builtin_cpu_supports("avx512bw") &&
                                            __builtin_cpu_supports("avx512dq") &&
                                            __builtin_cpu_supports("avx512vl"));
  const bool vnni = add(Isa::kAvx512Vnni, avx512 && __builtin_cpu_supports("avx512vnni"));
  add(Isa::kAmx, vnni && may_use_amx());
#elif defined(__aarch64__) && defined(__APPLE__)
  const auto has = [](const char* feature) {
    int value = 0;
    size_t size = sizeof(value);
    return sysctlbyname(feature, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  const bool neon = add(Isa::kNeon, has("hw.optional.arm.FEAT_DotProd"));
  add(Isa::kI8mm, neon && has("hw.optional.arm.FEAT_I8MM"));
#elif defined(__aarch64__)
  // HWCAP_ASIMDDP and HWCAP2_I8MM, which older system headers lack.
  constexpr unsigned long kDotProduct = 1UL << 20;
  constexpr unsigned long kInt8MatrixMultiply = 1UL << 13;
  const bool neon = add(Isa::kNeon, (getauxval(AT_HWCAP) & kDotProduct) != 0);
  add(Isa::kI8mm, neon && (getauxval(AT_HWCAP2) & kInt8MatrixMultiply) != 0);
#endif
  return isas;
}

}  // namespace

Isas detect_isas() {
  static const Isas kIsas = probe();
  return kIsas;
}

Isa best_of(Isas isas) {
  for (const Isa isa : {Isa::kAmx, Isa::kAvx512Vnni, Isa::kAvx512, Isa::kAvxVnni, Isa::kAvx2,
                        Isa::kI8mm, Isa::kNeon}) {
    if (isas[static_cast<int>(isa)]) return isa;
  }
  return Isa::kReference;
}

Status choose_isa(const char* request, Isas available, Isa& chosen) {
  chosen = best_of(available);
  if (request == nullptr || *request == '\0') return Status::success();
  for (int index = 0; index < kIsaCount; ++index) {
    const auto isa = static_cast<Isa>(index);
    if (strcasecmp(request, name_of(isa)) != 0) continue;
    OPKILN_REQUIRE(available[index],
                   "OPKILN_ISA asks for %s, which this processor lacks; its best is %s",
                   name_of(isa), name_of(chosen));
    chosen = isa;
    return Status::success();
  }
  return Status::error(
      "OPKILN_ISA must be reference, avx2, avxvnni, avx512, avx512vnni, amx, neon or i8mm, "
      "got \"%.64s\"",
      request);
}

}  // namespace opkiln::core
