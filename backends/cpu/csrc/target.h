// Compiles the code between the two macros for an instruction set. Unlike a compiler flag, this leaves the
// standard library's inline functions portable, so the linker cannot hand an AVX-512 copy to another path.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "types.h"

namespace hal {

// An instruction set that has only attention of its own, and writes and reads rows as `Base` does.
template <const Isa& Base>
static constexpr Isa with_rows_of(const char* name, decltype(Isa::attention) attention) {
  return {name, attention, [](Format stored) { return Base.store_row(stored); },
          [](Format stored) { return Base.load_row(stored); }};
}

}  // namespace hal

#define HAL_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define HAL_BEGIN_TARGET(features) \
  HAL_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define HAL_END_TARGET HAL_PRAGMA(clang attribute pop)
#else
#define HAL_BEGIN_TARGET(features) HAL_PRAGMA(GCC target(features))
#define HAL_END_TARGET
#endif

// GNU as knows Arm's dot products only from Armv8.2 on. Naming that drops the features of the build's own flags, and
// g++ then refuses to inline a fortified memcpy. So it is named only where those flags show no sign of Armv8.2.
#if defined(__ARM_FEATURE_DOTPROD) || defined(__ARM_FEATURE_JCVT) || \
    (defined(__ARM_FEATURE_QRDMX) && defined(__ARM_FEATURE_FP16_SCALAR_ARITHMETIC))
#define HAL_ARMV8_2
#elif defined(__ARM_FEATURE_CRYPTO)
#define HAL_ARMV8_2 "arch=armv8.2-a+crypto"
#else
#define HAL_ARMV8_2 "arch=armv8.2-a"
#endif

#ifdef __clang__  // clang 14 takes only this spelling
#define HAL_ARM_DOT "dotprod"
#define HAL_ARM_BF16 "dotprod,bf16"
#else
#define HAL_ARM_DOT HAL_ARMV8_2 "+dotprod"
#define HAL_ARM_BF16 HAL_ARMV8_2 "+dotprod+bf16"
#endif
