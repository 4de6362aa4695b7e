// The reader that multiplies int8 keys by 16-bit integers. The portable path has none.
#pragma once

#include "slices.h"

namespace hal {
namespace {

constexpr bool kHasIntegerReader = kLanes > 4;

// It reads 32 bytes of a key at a time. The two halves are the even and the odd elements.
struct IntegerReader {
  static constexpr int kElements = 32, kKeysInVector = kLanes == 16 ? 2 : 1, kOperands = 2 / kKeysInVector;
  // A format whose slices are 32 bytes long.
  static constexpr Format kFormat = kLanes == 16 ? Format::int8 : Format::bfloat16;
  static constexpr bool kDecodesByTable = false;

  using Sum = Ints;
  static HAL_INLINE Vec as_float(Ints sum) { return to_float(sum); }

#if HAL_LANES == 16
  static HAL_INLINE Vec query_operand(const float* half_slice) { return broadcast_half(half_slice); }

  template <class Slice>
  static HAL_INLINE void key_halves(Slice first, Slice second, Vec (&out)[2]) {
    const __m512i bytes = _mm512_inserti64x4(_mm512_castsi256_si512((__m256i)first.template part<BytePairs>()),
                                             (__m256i)second.template part<BytePairs>(), 1);
    out[0] = (Vec)_mm512_maddubs_epi16(_mm512_set1_epi16(1), bytes), out[1] = (Vec)((Shorts)bytes >> 8);
  }

  static HAL_INLINE Ints multiply_add(Vec a, Vec b, Ints sum) {
#ifdef HAL_VNNI
    return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#else
    return sum + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#endif
  }
#elif HAL_LANES == 8
  static HAL_INLINE Vec query_operand(const float* half_slice) { return load(half_slice); }

  template <class Slice>
  static HAL_INLINE void key_halves(Slice key, Slice, Vec (&out)[2]) {
    const Shorts bytes = key.template part<Shorts>();
    out[0] = (Vec)_mm256_maddubs_epi16(_mm256_set1_epi16(1), (__m256i)bytes), out[1] = (Vec)(bytes >> 8);
  }

  static HAL_INLINE Ints multiply_add(Vec a, Vec b, Ints sum) {
    return sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  }
#endif
};

}  // namespace
}  // namespace hal
