#include "core/cpu_features.h"

#include <strings.h>

#if defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#endif

namespace opkiln::core {

// Each test matches that level's compiler flags in cmake/OpkilnOps.cmake.
Isa detect_isa() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2")) {
    return Isa::kReference;
  }
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512vnni");
  return avx512 ? Isa::kAvx512 : Isa::kAvx2;
#elif defined(__aarch64__) && defined(__APPLE__)
  const auto has = [](const char* feature) {
    int value = 0;
    size_t size = sizeof(value);
    return sysctlbyname(feature, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  if (!has("hw.optional.arm.FEAT_DotProd")) return Isa::kReference;
  return has("hw.optional.arm.FEAT_I8MM") ? Isa::kI8mm : Isa::kNeon;
#elif defined(__aarch64__)
  // HWCAP_ASIMDDP and HWCAP2_I8MM, which older system headers lack.
  constexpr unsigned long kDotProduct = 1UL << 20;
  constexpr unsigned long kInt8MatrixMultiply = 1UL << 13;
  if ((getauxval(AT_HWCAP) & kDotProduct) == 0) return Isa::kReference;
  return (getauxval(AT_HWCAP2) & kInt8MatrixMultiply) != 0 ? Isa::kI8mm : Isa::kNeon;
#else
  return Isa::kReference;
#endif
}

bool supports(Isa best, Isa isa) {
  const bool same_architecture = (best >= Isa::kNeon) == (isa >= Isa::kNeon);
  return isa == Isa::kReference || (same_architecture && isa <= best);
}

Status choose_isa(const char* request, Isa best, Isa& chosen) {
  chosen = best;
  if (request == nullptr || *request == '\0') return Status::success();
  for (int index = 0; index < kIsaCount; ++index) {
    const auto isa = static_cast<Isa>(index);
    if (strcasecmp(request, name_of(isa)) != 0) continue;
    OPKILN_REQUIRE(supports(best, isa),
                   "OPKILN_ISA asks for %s, which this processor lacks; its best is %s",
                   name_of(isa), name_of(best));
    chosen = isa;
    return Status::success();
  }
  return Status::error("OPKILN_ISA must be reference, avx2, avx512, neon or i8mm, got \"%.64s\"",
                       request);
}

}  // namespace opkiln::core
