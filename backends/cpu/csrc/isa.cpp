#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "types.h"

#ifdef __x86_64__
#include "tiles.h"
#endif

namespace hal {

#ifdef __x86_64__
// Linux's grant is for good, and enlarges the signal frames of the whole process.
static bool has_tiles(bool ask) {
  constexpr unsigned kBf16AndTile = 1 << 22 | 1 << 24, kConfigAndData = 1 << 17 | 1 << 18;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA
  return (tiles::cpuid_7_edx() & kBf16AndTile) == kBf16AndTile && (tiles::xcr0() & kConfigAndData) == kConfigAndData &&
         (!ask || tiles::arch_prctl(kRequestPermission, kTileData) == 0);
}
#endif

std::vector<const Isa*> supported_isas([[maybe_unused]] std::string_view wanted) {
  std::vector<const Isa*> isas;
#ifdef __x86_64__
  // No processor has AVX2 and FMA without F16C.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#ifdef HAL_EMULATE_BF16
  const bool bf16 = true;
#else
  const bool bf16 = __builtin_cpu_supports("avx512bf16");
#endif
  const bool byte_instructions = __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vnni");
  if (avx512 && bf16 && byte_instructions) {
    if (has_tiles(wanted.empty() || wanted == kAmx.name)) isas.push_back(&kAmx);
    isas.push_back(&kAvx512Bf16);
  }
  if (avx512) isas.push_back(&kAvx512);
  if (avx2) isas.push_back(&kAvx2);
#elif defined(__aarch64__)
#ifdef __linux__
  // HWCAP_ASIMDDP and HWCAP2_BF16, which older C libraries do not name.
  const bool dot = getauxval(AT_HWCAP) >> 20 & 1, bf16 = getauxval(AT_HWCAP2) >> 14 & 1;
  if (dot && bf16) isas.push_back(&kNeonBf16);
  if (dot) isas.push_back(&kNeonDot);
#endif
  isas.push_back(&kNeon);
#endif
  isas.push_back(&kPortable);
  return isas;
}

}  // namespace hal
