#include "types.h"

namespace hal {

std::vector<const Isa*> supported_isas() {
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
  if (avx512 && bf16 && byte_instructions) isas.push_back(&kAvx512Bf16);
  if (avx512) isas.push_back(&kAvx512);
  if (avx2) isas.push_back(&kAvx2);
#endif
  isas.push_back(&kPortable);
  return isas;
}

}  // namespace hal
