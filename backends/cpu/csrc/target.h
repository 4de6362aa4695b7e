// Compiles the code between the two macros for an instruction set. Unlike a compiler flag, this leaves the
// standard library's inline functions portable, so the linker cannot hand an AVX-512 copy to another path.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "types.h"

#define HAL_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define HAL_BEGIN_TARGET(features) \
  HAL_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define HAL_END_TARGET HAL_PRAGMA(clang attribute pop)
#else
#define HAL_BEGIN_TARGET(features) HAL_PRAGMA(GCC target(features))
#define HAL_END_TARGET
#endif
